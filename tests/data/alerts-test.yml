# Each alert is quiet at first, and fires once its fault has lasted.
rule_files: [../../config/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="edgetrust"}', values: 1 1 0x40 }
    alert_rule_test:
      - { eval_time: 1m, alertname: EdgetrustDown }
      - eval_time: 40m
        alertname: EdgetrustDown
        exp_alerts:
          - exp_labels: { job: edgetrust, severity: critical }
            exp_annotations: { summary: "The agent does not answer. If it has died, its blocks are expiring." }
  - interval: 1m
    input_series:
      - { series: 'edgetrust_devices{state="quarantined"}', values: 2x40 }
      - { series: 'edgetrust_blocked_devices', values: 2 2 1x40 }
      - { series: 'edgetrust_enforcing', values: 1x40 }
    alert_rule_test:
      - { eval_time: 1m, alertname: EdgetrustNotBlocking }
      - eval_time: 40m
        alertname: EdgetrustNotBlocking
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "A quarantined device is not blocked. `edgetrust status` says why." }
  - interval: 1m
    input_series:
      - { series: 'edgetrust_firewall_up', values: 1 1 0x40 }
    alert_rule_test:
      - { eval_time: 1m, alertname: EdgetrustFirewallFailing }
      - eval_time: 40m
        alertname: EdgetrustFirewallFailing
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "Changes to the firewall are failing." }
  - interval: 1m
    input_series:
      - { series: 'edgetrust_quarantines_over_limit_total', values: 0 0 0+1x40 }
    alert_rule_test:
      - { eval_time: 1m, alertname: EdgetrustQuarantineLimit }
      - eval_time: 40m
        alertname: EdgetrustQuarantineLimit
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "The limit on automatic quarantines has been reached." }
  - interval: 1m
    input_series:
      - { series: 'edgetrust_packets_total', values: 0 10x42 }
      - { series: 'edgetrust_interfaces', values: 1x42 }
    alert_rule_test:
      - { eval_time: 1m, alertname: EdgetrustBlind }
      - eval_time: 40m
        alertname: EdgetrustBlind
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "The agent sees no traffic." }
  - interval: 1m
    input_series:
      - { series: 'edgetrust_devices{state="quarantined"}', values: 0 0 2x40 }
    alert_rule_test:
      - { eval_time: 1m, alertname: EdgetrustDeviceQuarantined }
      - eval_time: 40m
        alertname: EdgetrustDeviceQuarantined
        exp_alerts:
          - exp_labels: { state: quarantined, severity: warning }
            exp_annotations: { summary: "Devices in quarantine: 2." }
  - interval: 1m
    input_series:
      - { series: 'edgetrust_devices{state="silent"}', values: 3x40 }
    alert_rule_test:
      - { eval_time: 1m, alertname: EdgetrustDevicesNeedALook }
      - eval_time: 40m
        alertname: EdgetrustDevicesNeedALook
        exp_alerts:
          - exp_labels: { state: silent, severity: info }
            exp_annotations: { summary: "Devices that are silent: 3." }
  - interval: 1m
    input_series:
      - { series: 'edgetrust_capture_dropped_total', values: 0 0 0+9x40 }
    alert_rule_test:
      - { eval_time: 1m, alertname: EdgetrustOverloaded }
      - eval_time: 40m
        alertname: EdgetrustOverloaded
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "Scoring cannot keep up with the traffic." }
  - interval: 1m
    input_series:
      - { series: 'edgetrust_turned_away_total{table="devices"}', values: 0 0 0+9x40 }
    alert_rule_test:
      - { eval_time: 1m, alertname: EdgetrustTableFull }
      - eval_time: 40m
        alertname: EdgetrustTableFull
        exp_alerts:
          - exp_labels: { table: devices, severity: warning }
            exp_annotations: { summary: "The table of devices is full." }
  - interval: 1m
    input_series:
      - { series: 'edgetrust_state_saved', values: 1x42 }
      - { series: 'edgetrust_config_loaded', values: 1 1 0x40 }
    alert_rule_test:
      - { eval_time: 1m, alertname: EdgetrustDegraded }
      - eval_time: 40m
        alertname: EdgetrustDegraded
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "The disk, the config, the fleet or the broker has a fault. `edgetrust status` says which." }
  - interval: 1m
    input_series:
      - { series: 'edgetrust_devices{state="restricted"}', values: 2x40 }
      - { series: 'edgetrust_enforced_restrictions', values: 2 2 1x40 }
      - { series: 'edgetrust_enforcing', values: 1x40 }
      - { series: 'edgetrust_events_total{event="restricted"}', values: 0x30 1x10 }
    alert_rule_test:
      - { eval_time: 1m, alertname: EdgetrustNotRestricting }
      - { eval_time: 20m, alertname: EdgetrustDeviceRestricted }
      - eval_time: 40m
        alertname: EdgetrustNotRestricting
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "A restriction is not enforced. `edgetrust status` says why." }
      - eval_time: 40m
        alertname: EdgetrustDeviceRestricted
        exp_alerts:
          - exp_labels: { event: restricted, severity: warning }
            exp_annotations: { summary: "A device was restricted. `edgetrust status --state restricted` lists them." }
