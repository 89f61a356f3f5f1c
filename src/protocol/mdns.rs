//! Multicast DNS (RFC 6762) and DNS-SD (RFC 6763): a device's host name, services and model.

use smallvec::SmallVec;

use super::dns_message::{Message, Name, Record, record_type};
use super::observation::{AttributeKind, Observation};
use super::parser::{Emit, Input, Interest, ProtocolParser, emit_attribute};
use crate::config;
use crate::packet::PacketKind;
use crate::types::address::Addr;
use crate::types::ports;

/// Further questions and records of one message are ignored.
const MAX_RECORDS: usize = 64;
const MODEL_KEYS: [&[u8]; 9] = [
    b"md",
    b"model",
    b"model_name",
    b"model_number",
    b"modelid",
    b"ty",
    b"usb_mdl",
    b"am",
    b"product",
];
const MANUFACTURER_KEYS: [&[u8]; 4] = [b"manufacturer", b"mfg", b"usb_mfg", b"vendor"];

/// The mDNS parser. It has no state.
#[derive(Default)]
pub(super) struct Mdns;

impl ProtocolParser for Mdns {
    const TRANSPORTS: &[PacketKind] = &[PacketKind::Udp];

    fn get_ports(_config: &config::Readings) -> &[u16] {
        &[ports::MDNS]
    }

    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        let Some(message) = Message::parse(input.bytes) else {
            return Interest::Continue;
        };
        if !message.is_response() {
            let questions = message.iter_questions().take(MAX_RECORDS);
            let names = questions.map(|question| question.name);
            emit_service_types(AttributeKind::MdnsQuery, names, emit);
        }
        if input.packet.src_port == ports::MDNS {
            emit_records(message, input.packet.src, emit);
        }
        Interest::Continue
    }
}

fn emit_records(message: Message<'_>, source: Addr, emit: &mut impl Emit) {
    let iter_records = || message.iter_records().take(MAX_RECORDS);
    let own_record = iter_records().find(|record| record.get_address() == Some(source));
    if let Some(record) = &own_record
        && let Some(label) = record.name.iter_labels().next()
    {
        emit(Observation::MdnsHostName(label));
    }
    // A reflector repeats the records of other hosts, and a query lists answers that others gave.
    let is_reflected = own_record.is_none()
        && iter_records()
            .filter_map(|record| record.get_address())
            .any(|address| address.is_v4() == source.is_v4());
    if is_reflected || !message.is_response() {
        return;
    }
    let service_names = iter_records().filter_map(|record| match record.record_type {
        record_type::PTR => Some(record.get_target()),
        record_type::SRV => Some(record.name),
        _ => None,
    });
    emit_service_types(AttributeKind::MdnsService, service_names, emit);
    for record in iter_records().filter(|record| record.record_type == record_type::TXT) {
        emit_text_attributes(&record, emit);
    }
}

/// Emits each distinct service type in `names`, such as `_hap._tcp`.
fn emit_service_types<'a>(
    kind: AttributeKind,
    names: impl Iterator<Item = Name<'a>>,
    emit: &mut impl Emit,
) {
    let mut emitted = SmallVec::<[&[u8]; 2], 4>::new();
    for name in names {
        let service_type = name
            .iter_labels()
            .zip(name.iter_labels().skip(1))
            .find(|(_, transport)| matches!(*transport, b"_tcp" | b"_udp"))
            .map(<[&[u8]; 2]>::from);
        if let Some(labels) = service_type
            && !emitted.contains(&labels)
        {
            emitted.push(labels);
            emit_attribute(kind, &labels.join(&b'.'), emit);
        }
    }
}

fn emit_text_attributes(record: &Record<'_>, emit: &mut impl Emit) {
    let mut remaining = record.data;
    while let Some((&length, rest)) = remaining.split_first()
        && let Some((entry, rest)) = rest.split_at_checked(length.into())
    {
        remaining = rest;
        let Some(separator) = memchr::memchr(b'=', entry) else {
            continue;
        };
        let is_key = |key: &&[u8]| key.eq_ignore_ascii_case(&entry[..separator]);
        let value = &entry[separator + 1..];
        if MODEL_KEYS.iter().any(is_key) {
            emit_attribute(AttributeKind::MdnsModel, value, emit);
        } else if MANUFACTURER_KEYS.iter().any(is_key) {
            emit_attribute(AttributeKind::MdnsManufacturer, value, emit);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::dns_message::builder::{build_message, encode_name};
    use super::super::test_flow::TestFlow;
    use super::*;

    fn build_announcement(address: [u8; 4]) -> Vec<u8> {
        let instance = "Lamp._hap._tcp.local";
        let answers = [
            (
                "_hap._tcp.local",
                record_type::PTR,
                120,
                &encode_name(instance)[..],
            ),
            (instance, record_type::SRV, 120, b"\0\0\0\0\0\x50\0"),
            (
                instance,
                record_type::TXT,
                120,
                b"\x04id=7\x09md=BSB002\x08MFG=Acme",
            ),
            ("Lamp-7.local", record_type::A, 120, &address),
        ];
        build_message(0, 0x8400, &[], &answers)
    }

    #[test]
    fn announcement_yields_host_name_service_and_model() {
        assert_eq!(
            TestFlow::udp(ports::MDNS).send_from_server(&build_announcement([10, 0, 0, 2])),
            [
                "mdns-host-name Lamp-7",
                "mdns-service _hap._tcp",
                "mdns-model BSB002",
                "mdns-manufacturer Acme",
            ]
        );
    }

    #[test]
    fn reflected_announcement_yields_nothing() {
        let announcement = build_announcement([10, 9, 9, 9]);
        assert!(
            TestFlow::udp(ports::MDNS)
                .send_from_server(&announcement)
                .is_empty()
        );
    }

    #[test]
    fn query_yields_searched_service() {
        let query = build_message(0, 0, &[("_ipp._tcp.local", record_type::PTR)], &[]);
        assert_eq!(
            TestFlow::udp(ports::MDNS).send_from_client(&query),
            ["mdns-query _ipp._tcp"]
        );
    }
}
