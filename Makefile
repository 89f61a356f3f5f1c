SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
TARGET_DIR := $(abspath $(or $(CARGO_TARGET_DIR),target))
AGENT := $(TARGET_DIR)/release/edgetrust
# Tools that Debian does not package, and that are not on the PATH, are installed here.
TOOLS_DIR := $(TARGET_DIR)/tools
export PATH := $(PATH):$(TOOLS_DIR)/bin:$(TOOLS_DIR)/lint/bin

TO_BUILD := build-essential pkg-config libpcap-dev
TO_TEST := nftables iproute2 iptables ipset jq curl openssl iputils-ping nmap zstd xz-utils tcpdump tshark udhcpc dnsmasq-base \
	openssh-server openssh-client sshpass \
	mosquitto mosquitto-clients libcoap3-bin python3-pymodbus python3-serial-asyncio python3-cbor2 \
	protobuf-compiler prometheus nats-server chromium systemd rsyslog ieee-data iperf3
NODE_MODULES := tests/console/node_modules/.package-lock.json
TO_PACKAGE := dpkg-dev lintian
TO_LOAD := iproute2 nftables curl tcpreplay python3
TO_COMPARE := $(TO_LOAD) tcpdump wireshark-common fastnetmon iperf3 nmap

# Installs those of the Debian packages that are missing.
define install
	@missing=$$(for p in $(1); do dpkg-query -Wf '$${Status}' $$p 2>/dev/null | grep -q 'ok installed' || echo $$p; done); \
	[ -z "$$missing" ] || { $(SUDO) apt-get update && \
	$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $$missing; }
endef

# Builds a tool from crates.io without optimization, at low priority, in a temporary directory.
define install_crate
	command -v $(1) >/dev/null || env -u CARGO_TARGET_DIR nice cargo install --quiet --debug --locked --root $(TOOLS_DIR) $(1)
endef

# Packages $(1)/release/edgetrust into the same directory.
define build_deb
	$(1)/release/edgetrust manual $(1)/release/manual
	gzip -9nf $(1)/release/manual/*.1
	CARGO_TARGET_DIR=$(1) cargo deb --no-build --output $(1)/release/ $(2)
endef

.PHONY: build demo test test-all test-deb lint bench soak fuzz deb packages deb-tool lint-tools suricata

build: packages
	cargo build --release --locked

demo: build
	@$(AGENT) demo

test: packages
	cargo test --locked

# The rest of the tests. Run it as root, with EDGETRUST_DATA naming the public data.
test-all: test $(NODE_MODULES)
	$(call install,$(TO_TEST))
	cargo test --locked --test integration -- --ignored --test-threads 3

# Checks a package of the debug binary. Run it as root.
test-deb: packages deb-tool
	$(call install,$(TO_PACKAGE))
	cargo build --locked
	install -D $(TARGET_DIR)/debug/edgetrust $(TARGET_DIR)/test-deb/release/edgetrust
	$(call build_deb,$(TARGET_DIR)/test-deb,--fast)
	tests/scripts/check-package $(TARGET_DIR)/test-deb/release/edgetrust_*.deb

lint: packages lint-tools $(NODE_MODULES)
	cargo fmt --check
	npm --prefix tests/console run lint
	ruff check && ruff format --check && mypy
	cargo deny --locked check bans licenses sources
	cargo clippy --locked --all-targets --all-features -- -D warnings
	RUSTDOCFLAGS='-D warnings' cargo doc --locked --no-deps --lib --all-features --document-private-items
	cargo clippy --locked --no-default-features -- -D warnings

bench: build suricata
	$(call install,$(TO_COMPARE))
	for name in gateway compare shapes commands; do $(SUDO) python3 benches/$$name.py $(AGENT) || exit; done

# Debian 12 has Suricata only in its backports, so this adds that source where it is needed.
suricata:
	@command -v suricata >/dev/null || { \
	$(SUDO) apt-get update && . /etc/os-release && suite=$$VERSION_CODENAME && \
	if ! apt-cache show suricata 2>/dev/null | grep -q '^Filename'; then \
		suite=$$suite-backports; \
		echo "deb http://deb.debian.org/debian $$suite main" | $(SUDO) tee /etc/apt/sources.list.d/$$suite.list; \
		$(SUDO) apt-get update; \
	elif apt-cache policy suricata | grep -q backports; then suite=$$suite-backports; fi && \
	$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends -t $$suite suricata; }

soak: build
	$(call install,$(TO_LOAD))
	cargo bench --locked --bench endurance
	$(SUDO) python3 benches/soak.py $(AGENT)

fuzz: packages
	tests/fuzz/run

deb: build deb-tool
	$(call build_deb,$(TARGET_DIR))

deb-tool:
	$(call install_crate,cargo-deb)

# conda-forge has prebuilt binaries. Without micromamba, they come from PyPI and crates.io.
$(NODE_MODULES): tests/console/package-lock.json
	npm --prefix tests/console ci

lint-tools:
ifneq ($(shell command -v micromamba),)
	[ -x $(TOOLS_DIR)/lint/bin/mypy ] || micromamba create -qy -p $(TOOLS_DIR)/lint -c conda-forge cargo-deny ruff mypy
else
	$(call install,python3-venv)
	[ -x $(TOOLS_DIR)/lint/bin/mypy ] || { python3 -m venv $(TOOLS_DIR)/lint && $(TOOLS_DIR)/lint/bin/pip install -q ruff mypy; }
	$(call install_crate,cargo-deny)
endif

packages:
	$(call install,$(TO_BUILD))
