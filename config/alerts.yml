# Prometheus alert rules. They expect the scrape job to be called edgetrust.
groups:
  - name: edgetrust
    rules:
      - alert: EdgetrustDown
        expr: up{job="edgetrust"} == 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "The agent does not answer. If it has died, its blocks are expiring." }
      - alert: EdgetrustNotBlocking
        expr: >-
          (edgetrust_devices{state="quarantined"} > ignoring(state) edgetrust_blocked_devices)
          and ignoring(state) edgetrust_enforcing == 1
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "A quarantined device is not blocked. `edgetrust status` says why." }
      - alert: EdgetrustNotRestricting
        expr: >-
          (edgetrust_devices{state="restricted"} > ignoring(state) edgetrust_enforced_restrictions)
          and ignoring(state) edgetrust_enforcing == 1
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "A restriction is not enforced. `edgetrust status` says why." }
      - alert: EdgetrustFirewallFailing
        expr: edgetrust_firewall_up == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "Changes to the firewall are failing." }
      - alert: EdgetrustQuarantineLimit
        expr: increase(edgetrust_quarantines_over_limit_total[10m]) > 0
        labels: { severity: critical }
        annotations: { summary: "The limit on automatic quarantines has been reached." }
      - alert: EdgetrustBlind
        expr: edgetrust_interfaces == 0 or rate(edgetrust_packets_total[30m]) == 0
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "The agent sees no traffic." }
      - alert: EdgetrustDeviceQuarantined
        expr: edgetrust_devices{state="quarantined"} > 0
        labels: { severity: warning }
        annotations: { summary: "Devices in quarantine: {{ $value }}." }
      # It counts events, because a group can be restricted permanently by the config.
      - alert: EdgetrustDeviceRestricted
        expr: increase(edgetrust_events_total{event="restricted"}[15m]) > 0
        labels: { severity: warning }
        annotations: { summary: "A device was restricted. `edgetrust status --state restricted` lists them." }
      - alert: EdgetrustDevicesNeedALook
        expr: edgetrust_devices{state=~"suspect|silent"} > 0
        for: 15m
        labels: { severity: info }
        annotations: { summary: "Devices that are {{ $labels.state }}: {{ $value }}." }
      - alert: EdgetrustOverloaded
        expr: rate(edgetrust_capture_dropped_total[5m]) > 0 or edgetrust_lag_seconds > 2
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "Scoring cannot keep up with the traffic." }
      - alert: EdgetrustTableFull
        expr: increase(edgetrust_turned_away_total[15m]) > 0
        labels: { severity: warning }
        annotations: { summary: "The table of {{ $labels.table }} is full." }
      - alert: EdgetrustDegraded
        expr: >-
          edgetrust_state_saved == 0 or edgetrust_config_loaded == 0
          or edgetrust_fleet_connected == 0 or edgetrust_broker_connected == 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "The disk, the config, the fleet or the broker has a fault. `edgetrust status` says which." }
