//! Which hosts a sandbox may reach.

use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;
use std::sync::LazyLock;

use ipnet::IpNet;
use serde::Deserialize;
use url::Host;

const GROUPS: [(&str, &[&str]); 4] = [
    ("@npm", &["registry.npmjs.org", "registry.yarnpkg.com"]),
    ("@pypi", &["pypi.org", "files.pythonhosted.org"]),
    ("@crates", &["crates.io", "index.crates.io", "static.crates.io"]),
    (
        "@github",
        &["github.com", "api.github.com", "codeload.github.com", "*.githubusercontent.com"],
    ),
];

/// The IPv4 ranges that IANA marks as not globally reachable, multicast, Azure's host address, and
/// the like within IPv6's global unicast range. The rest of IPv6 is not public either.
static NOT_PUBLIC: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 \
     192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 \
     203.0.113.0/24 224.0.0.0/3 2001::/23 2001:db8::/32 2002::/16 3fff::/20"
        .split(' ')
        .map(|range| range.parse().expect("it is a range"))
        .collect()
});

/// A list such as `["@npm", "*.example.org:443", "10.1.0.0/16:8080"]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Hosts(Vec<Entry>);

#[derive(Clone, Debug)]
struct Entry {
    place: Place,
    ports: Ports,
}

#[derive(Clone, Debug)]
enum Place {
    Any,
    Name(String),
    /// The names that end with this, which begins with a dot.
    Below(String),
    Addresses(IpNet),
}

#[derive(Clone, Copy, Debug)]
enum Ports {
    Web,
    One(u16),
    Any,
}

impl TryFrom<Vec<String>> for Hosts {
    type Error = String;

    fn try_from(written: Vec<String>) -> Result<Self, String> {
        let entries =
            written.iter().flat_map(|text| match GROUPS.iter().find(|(name, _)| name == text) {
                Some((_, hosts)) => hosts.to_vec(),
                None => vec![text.as_str()],
            });
        entries.map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

impl FromStr for Entry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || {
            let groups = GROUPS.map(|(name, _)| name).join(", ");
            format!(
                "{text:?} is not a name, *.name, *, an address or a range, each with an optional :port, or one of {groups}"
            )
        };
        let (place, ports) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((place, "*")) => (place, Ports::Any),
            Some((place, port)) => (place, Ports::One(port.parse().map_err(|_| wrong())?)),
            None => (text, Ports::Web),
        };
        let below = place.strip_prefix("*.");
        let place =
            match (place.trim_matches(['[', ']']).parse(), Host::parse(below.unwrap_or(place))) {
                _ if place == "*" => Place::Any,
                (Ok(range), _) => Place::Addresses(range),
                (_, Ok(Host::Domain(name))) if !name.contains('*') => match below {
                    Some(_) => Place::Below(format!(".{}", name.trim_end_matches('.'))),
                    None => Place::Name(name.trim_end_matches('.').into()),
                },
                (_, Ok(host)) if below.is_none() => {
                    Place::Addresses(address_of(&host).ok_or_else(wrong)?.into())
                }
                _ => return Err(wrong()),
            };
        Ok(Self { place, ports })
    }
}

impl Hosts {
    pub fn join(&self, other: &Self) -> Self {
        Self([&self.0[..], &other.0].concat())
    }

    pub fn has(&self, host: &Host, port: u16) -> bool {
        self.on(port).any(|place| match (place, host) {
            (Place::Any, _) => true,
            (Place::Name(known), Host::Domain(name)) => name.trim_end_matches('.') == known,
            (Place::Below(ending), Host::Domain(name)) => {
                name.trim_end_matches('.').ends_with(ending)
            }
            (Place::Addresses(range), _) => {
                address_of(host).is_some_and(|address| range.contains(&address))
            }
            _ => false,
        })
    }

    /// Whether `host` is on the list by its own name, and not by a pattern.
    pub fn names(&self, host: &Host, port: u16) -> bool {
        self.on(port).any(|place| matches!((place, host), (Place::Name(known), Host::Domain(name)) if name == known))
    }

    /// Whether a host that is on the list may be reached at this address. Whoever controls a name
    /// can point it anywhere, so one that is not public must be on the list itself.
    pub fn admits(&self, address: IpAddr, port: u16) -> bool {
        let address = address.to_canonical();
        is_public(address)
            || self
                .on(port)
                .any(|place| matches!(place, Place::Addresses(range) if range.contains(&address)))
    }

    fn on(&self, port: u16) -> impl Iterator<Item = &Place> {
        let has_port = move |entry: &&Entry| match entry.ports {
            Ports::Web => matches!(port, 80 | 443),
            Ports::One(only) => port == only,
            Ports::Any => true,
        };
        self.0.iter().filter(has_port).map(|entry| &entry.place)
    }
}

fn address_of(host: &Host) -> Option<IpAddr> {
    match host {
        Host::Domain(_) => None,
        Host::Ipv4(address) => Some((*address).into()),
        Host::Ipv6(address) => Some(address.to_canonical()),
    }
}

fn is_public(address: IpAddr) -> bool {
    match address {
        // NAT64 leads to the IPv4 address at its end.
        IpAddr::V6(v6) if v6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            is_public(Ipv4Addr::from_bits(v6.to_bits() as u32).into())
        }
        IpAddr::V6(v6) if v6.segments()[0] >> 13 != 1 => false,
        _ => !NOT_PUBLIC.iter().any(|range| range.contains(&address)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(entries: &[&str]) -> Result<Hosts, String> {
        entries.iter().map(|entry| entry.to_string()).collect::<Vec<_>>().try_into()
    }

    #[test]
    fn a_list_has_exactly_its_names_and_ports() {
        let list =
            hosts(&["@npm", "*.Example.org:8443", "git.corp.:*", "10.1.0.0/16:80", "[fd00::1]"])
                .unwrap();
        for (host, port, expected) in [
            ("REGISTRY.npmjs.org.", 443, true),
            ("registry.npmjs.org", 22, false),
            ("registry.npmjs.org.evil.test", 443, false),
            ("a.b.example.org", 8443, true),
            ("example.org", 8443, false),
            ("badexample.org", 8443, false),
            ("a.example.org", 443, false),
            ("git.corp", 22, true),
            ("0x0a.1.2.3", 80, true),
            ("[::ffff:10.1.0.1]", 80, true),
            ("10.2.0.1", 80, false),
            ("[fd00::1]", 443, true),
        ] {
            assert_eq!(list.has(&Host::parse(host).unwrap(), port), expected, "{host}:{port}");
        }
        for wrong in [
            "@nope",
            "https://example.org",
            "a*.org",
            "example.org:http",
            "",
            "*.10.0.0.1",
            "fd00::1",
        ] {
            assert!(hosts(&[wrong]).is_err(), "{wrong}");
        }
    }

    #[test]
    fn an_address_that_is_not_public_must_be_named_with_its_port() {
        let list = hosts(&["*:*", "10.1.0.0/16:443"]).unwrap();
        let admits = |address: &str, port| list.admits(address.parse().unwrap(), port);
        for address in [
            "127.0.0.1",
            "0.0.0.0",
            "10.0.0.1",
            "172.31.255.255",
            "192.168.1.1",
            "169.254.169.254",
            "100.100.100.200",
            "255.255.255.255",
            "::1",
            "::",
            "fe80::1",
            "fd00:ec2::254",
            "::ffff:127.0.0.1",
            "::127.0.0.1",
            "64:ff9b::a9fe:a9fe",
            "2002:7f00:1::",
            "ff02::1",
        ] {
            assert!(!admits(address, 443), "{address}");
        }
        assert!(
            ["8.8.8.8", "172.32.0.1", "2606:4700::1", "64:ff9b::808:808", "10.1.2.3"]
                .iter()
                .all(|address| admits(address, 443))
        );
        assert!(!admits("10.1.2.3", 22));
    }
}
