//! Unit tests of endpoint profiles.

use super::*;

const START_SECONDS: u64 = 1_750_000_000;

fn get_time(hours: u64) -> Time {
    Time::from_secs(START_SECONDS + hours * 3600)
}

fn connect(profile: &mut EndpointProfile, address: u32, port: u16, hours: u64) -> Endpoint {
    let connection = Connection {
        address: Addr::v4(address),
        mac: None,
        transport: Transport::Tcp,
        port,
        direction: EndpointDirection::Out,
        is_remote: true,
        is_answered: true,
    };
    profile
        .record_connection(connection, false, get_time(hours))
        .unwrap()
        .clone()
}

fn resolve(profile: &mut EndpointProfile, name: &str, address: u32) {
    profile.record_answer(&Name::new(name.into()), &[Addr::v4(address)], get_time(0));
}

fn build_stable_profile() -> EndpointProfile {
    let mut profile = EndpointProfile::default();
    resolve(&mut profile, "example.com", 1);
    for hour in 0..=24 {
        assert_eq!(profile.status, ProfileStatus::Learning);
        connect(&mut profile, 1, 443, hour);
    }
    assert_eq!(profile.status, ProfileStatus::Stable);
    profile
}

#[test]
fn known_name_at_new_address_is_same_endpoint() {
    let mut profile = build_stable_profile();
    resolve(&mut profile, "example.com", 2);
    assert!(connect(&mut profile, 2, 443, 30).is_accepted());
    assert!(!connect(&mut profile, 2, 444, 30).is_accepted());
    assert!(!connect(&mut profile, 3, 443, 30).is_accepted());
}

#[test]
fn asserted_name_does_not_disguise_unresolved_address() {
    let mut profile = build_stable_profile();
    let id = connect(&mut profile, 9, 443, 30).id;
    let id = profile.record_asserted_name(id, Name::new("example.com".into()));
    assert!(!profile.get_mut(id).unwrap().is_accepted());
}

#[test]
fn constant_novelty_makes_profile_open_and_stays_bounded() {
    let mut profile = EndpointProfile::default();
    for number in 0..1000 {
        resolve(&mut profile, &format!("site{number}.com"), number);
        connect(&mut profile, number, 443, u64::from(number) / 20);
    }
    assert_eq!(profile.status, ProfileStatus::Open);
    assert_eq!(profile.endpoints().len(), MAX_ENDPOINTS);
}

#[test]
fn five_endpoints_fit_in_500_bytes() {
    const THIN_VEC_HEADER_BYTES: usize = 16;
    let mut profile = EndpointProfile::default();
    for number in 1..=5 {
        resolve(&mut profile, &format!("site{number}.com"), number);
        connect(&mut profile, number, 443, 0);
    }
    assert!(
        profile.answers.capacity() == 0
            && profile
                .endpoints
                .iter()
                .all(|endpoint| endpoint.details.is_none())
    );
    let bytes = size_of::<EndpointProfile>()
        + THIN_VEC_HEADER_BYTES
        + profile.endpoints.capacity() * size_of::<Endpoint>();
    eprintln!("{bytes} bytes");
    assert!(bytes <= 500, "{bytes}");
}
