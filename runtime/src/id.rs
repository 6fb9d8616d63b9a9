//! The names of things. Those that the gateway mints hold 128 random bits.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

macro_rules! random_id {
    ($(#[$doc:meta])* $vis:vis $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        $vis struct $name(pub(crate) [u8; 16]);

        impl $name {
            $vis fn random() -> Self {
                Self(rand::random())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                write!(f, "{:032x}", u128::from_be_bytes(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = hex::FromHexError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                hex::FromHex::from_hex(text).map(Self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(text: D) -> Result<Self, D::Error> {
                String::deserialize(text)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    };
}

random_id! {
    /// A session, as its clients know it. Its agent has another id for it.
    pub SessionId
}
random_id! {
    /// One client's ACP connection, over either transport.
    pub ConnectionId
}
random_id! {
    /// One sandbox. It is never used twice.
    pub SandboxId
}
random_id! {
    /// A workspace and a home. They are made before their session, for a warm agent.
    pub(crate) FolderId
}

random_id! {
    /// One gateway process of a cluster.
    pub NodeId
}

/// Whose a session or a connection is.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Owner {
    /// Equal subjects from two issuers are different people.
    pub issuer: Arc<str>,
    pub tenant: Arc<str>,
    pub subject: Arc<str>,
}
