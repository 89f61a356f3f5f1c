//! Decodes sample payloads of each encoding.

use super::*;
use crate::protocol::ScopeId;
use crate::protocol::quantity::Unit;

fn decode_bytes(format: Format, bytes: &[u8]) -> Fields {
    let mut fields = Fields::default();
    decode(format, bytes, &mut fields);
    fields
}

/// Returns each number as `name=value`, followed by its own unit.
fn format_fields(bytes: impl AsRef<[u8]>) -> Vec<String> {
    let fields = decode_bytes(Format::Unknown, bytes.as_ref());
    let format_field = |field| {
        let [name, unit] =
            [fields.get_name(field), fields.get_unit_text(field)].map(String::from_utf8_lossy);
        format!("{name}={}{unit}", field.value)
    };
    fields.as_slice().iter().map(format_field).collect()
}

fn get_units(format: Format, bytes: &[u8]) -> Vec<Unit> {
    decode_bytes(format, bytes)
        .as_slice()
        .iter()
        .map(|field| field.unit.unit)
        .collect()
}

#[test]
fn decimal_comma_is_one_number() {
    for (text, expected) in [
        ("21,5", &["=21.5"][..]),
        ("-0,125 °C", &["=-0.125°C"]),
        ("21,5;40,25", &["0=21.5", "1=40.25"]),
        ("t=21,5,h=40,2", &["t=21.5", "h=40.2"]),
        ("t=21,h=40", &["t=21", "h=40"]),
        ("21.5,40", &["0=21.5", "1=40"]),
        ("21,5,40", &["0=21", "1=5", "2=40"]),
        (r#"{"t":"21,5","n2":"1,234"}"#, &["t=21.5"]),
    ] {
        assert_eq!(format_fields(text), expected, "{text}");
    }
}

#[test]
fn cbor_tags_keep_other_values() {
    // {"at": 1(1700000000), "t": 4([-1, 215]), "u2": 32("x"), "h": 1000(40)}
    let map = b"\xa4\x62at\xc1\x1a\x65\x53\xf1\x00\x61t\xc4\x82\x20\x18\xd7\x62u2\xd8\x20\x61x\x61h\xd9\x03\xe8\x18\x28";
    assert_eq!(format_fields(map), ["t=21.5", "h=40"]);
    for tag in [&b"\xd9\xd9\xf7"[..], b"\xd8\xc8", b"\xc6"] {
        assert_eq!(format_fields([tag, map].concat()), ["t=21.5", "h=40"]);
    }
    assert_eq!(format_fields("т=21"), ["т=21"]);
}

#[test]
fn senml_times_are_not_readings() {
    let pack = r#"[{"bn":"d:","bt":1.3e9,"bu":"%RH","bver":5},{"v":20,"t":60},{"u":"lon","v":24.3,"t":60},
        {"n":"open","vb":true,"t":61},{"n":"label","vs":"7","t":62}]"#;
    assert_eq!(format_fields(pack), ["d:=20%RH", "d:=24.3lon"]);
    assert_eq!(
        format_fields(r#"{"bn":"/3303/0/","e":[{"n":"5700","v":21,"t":5}],"bt":99}"#),
        ["/3303/0/5700=21"]
    );
    assert_eq!(
        format_fields(r#"{"name":"kitchen","t":21.5,"bt":180}"#),
        ["t=21.5", "bt=180"]
    );
}

#[test]
fn unit_applies_to_its_map_or_object_instance() {
    let fahrenheit = Unit::parse(b"F");
    let tasmota = br#"{"DS18B20":{"Temperature":70.7},"TempUnit":"F"}"#;
    assert_eq!(get_units(Format::Unknown, tasmota), [fahrenheit]);
    let nested = br#"{"a":{"value":70,"unit":"degF"},"b":3}"#;
    assert_eq!(
        get_units(Format::Unknown, nested),
        [fahrenheit, Unit::UNKNOWN]
    );
    let senml =
        br#"[{"bn":"/3303/","n":"0/5700","v":70},{"n":"0/5701","vs":"Far"},{"n":"1/5700","v":21}]"#;
    assert_eq!(
        get_units(Format::Unknown, senml),
        [fahrenheit, Unit::UNKNOWN]
    );
    let tlv = b"\xe4\x16\x44\x42\x8c\0\0\xe3\x16\x45Far";
    assert_eq!(get_units(Format::Lwm2mTlv, tlv), [fahrenheit]);
}

#[test]
fn identifiers_apply_to_their_own_map() {
    let json = br#"{"deviceInfo":{"devEui":"a1"},"id":7,"object":{"t":1},"rxInfo":[{"channel":3,"rssi":-70}]}"#;
    let fields = decode_bytes(Format::Unknown, json);
    let format_scope = |scope| Vec::from_iter(fields.format_identifiers(scope, true));
    assert_eq!(format_scope(ScopeId::ROOT), ["devEui=a1", "id=7"]);
    assert_eq!(fields.as_slice()[0].scope, ScopeId::ROOT);
    assert_eq!(format_scope(fields.as_slice()[1].scope), ["channel=3"]);
}
