//! Which hosts and addresses a policy's `[network] allow` covers.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use url::Host;

/// `example.com`, `*.example.org`, `127.0.0.1:8080` or `*`. Without a port, it covers every port.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostPattern {
    /// In the form in which a parsed URL shows it, so that the two compare as text.
    host: String,
    port: Option<u16>,
}

impl TryFrom<String> for HostPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parse = || {
            let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
                Some((host, port)) => (host, Some(port.parse().ok()?)),
                None => (text.as_str(), None),
            };
            let (wild, name) = host.strip_prefix("*.").map_or(("", host), |name| ("*.", name));
            let host = match name {
                "*" => name.into(),
                _ if name.contains('*') => return None,
                // Parsing can bring out further dots, as from `。`.
                _ => format!("{wild}{}", Host::parse(Host::parse(name).ok()?.to_string().trim_end_matches('.')).ok()?),
            };
            Some(Self { host, port })
        };
        parse().ok_or_else(|| {
            format!("`{text}` is not a host; write it like example.com, *.example.org or 127.0.0.1:8080")
        })
    }
}

impl From<HostPattern> for String {
    fn from(pattern: HostPattern) -> Self {
        pattern.port.map_or(pattern.host.clone(), |port| format!("{}:{port}", pattern.host))
    }
}

impl HostPattern {
    pub fn covers(&self, host: &str, port: u16) -> bool {
        let host = host.trim_end_matches('.');
        let named = self.host.strip_prefix('*').map_or(self.host == host, |suffix| host.ends_with(suffix));
        named && self.covers_port(port)
    }

    pub fn port(&self) -> Option<u16> {
        self.port
    }

    pub fn includes(&self, other: &Self) -> bool {
        self.covers(&other.host, other.port.unwrap_or(0))
    }

    /// Whether this is the address itself, which alone opens a private one.
    pub fn lists(&self, address: IpAddr, port: u16) -> bool {
        let address = address.to_canonical();
        let itself = self.host.trim_matches(['[', ']']).parse() == Ok(address);
        (itself || (self.host == "localhost" && address.is_loopback())) && self.covers_port(port)
    }

    fn covers_port(&self, port: u16) -> bool {
        self.port.is_none_or(|own| own == port)
    }
}

/// Whether an address may lead to this machine or its own networks.
pub fn is_private(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(v4) => {
            let reserved =
                matches!(v4.octets(), [0 | 224..=255, ..] | [100, 64..=127, ..] | [192, 0, 0, _] | [198, 18..=19, ..]);
            reserved || v4.is_private() || v4.is_loopback() || v4.is_link_local()
        }
        // NAT64 and 6to4 carry an IPv4 address. Otherwise only 2000::/3 is public.
        IpAddr::V6(v6) => match v6.segments() {
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                is_private(IpAddr::V4((u32::from(high) << 16 | u32::from(low)).into()))
            }
            [first, ..] => !(0x2000..0x4000).contains(&first),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(text: &str) -> Result<HostPattern, String> {
        text.to_owned().try_into()
    }

    #[test]
    fn patterns_cover_whole_labels_and_their_own_port() {
        let cases = [
            ("Example.COM", "example.com.", 443, true),
            ("example.com", "a.example.com", 443, false),
            ("*.example.org", "a.b.example.org", 80, true),
            ("*.example.org", "badexample.org", 80, false),
            ("bücher.example", "xn--bcher-kva.example", 80, true),
            ("127.0.0.1:8080", "127.0.0.1", 8081, false),
            ("[::1]:80", "[::1]", 80, true),
            ("*", "any.example", 1, true),
        ];
        for (text, host, port, expected) in cases {
            assert_eq!(pattern(text).unwrap().covers(host, port), expected, "{text} {host}");
        }
        for text in ["https://example.com", "example.com/path", "", "*example.com", "a:b"] {
            assert!(pattern(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_private_address_is_known_in_each_of_its_forms() {
        for address in
            ["10.0.0.1", "0.0.0.0", "100.64.0.1", "169.254.0.1", "::1", "::ffff:127.0.0.1", "64:ff9b::a00:1", "fd00::1"]
        {
            assert!(is_private(address.parse().unwrap()), "{address}");
            assert!(!pattern("*").unwrap().lists(address.parse().unwrap(), 80));
        }
        assert!(!is_private("203.0.113.7".parse().unwrap()) && !is_private("2001:db8::1".parse().unwrap()));
    }
}
