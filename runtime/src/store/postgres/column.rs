//! How the gateway's types are kept in PostgreSQL's.

use std::sync::Arc;

use tokio_postgres::Row;
use tokio_postgres::types::{FromSqlOwned, ToSql};

use crate::id::{FolderId, NodeId};
use crate::{SandboxId, SessionId};

pub(crate) type Argument = Box<dyn ToSql + Send + Sync>;

/// SQL, with its arguments.
pub(crate) struct Statement(pub(crate) &'static str, pub(crate) Vec<Argument>);

macro_rules! sql {
    ($text:expr $(, $argument:expr)* $(,)?) => {
        $crate::store::postgres::Statement($text, vec![$(Box::new($crate::store::postgres::Column::stored(&$argument))),*])
    };
}
pub(crate) use sql;

pub(crate) trait Column {
    type Stored: ToSql + FromSqlOwned + Send + Sync + 'static;

    fn stored(&self) -> Self::Stored;
    fn read(stored: Self::Stored) -> Self;
}

macro_rules! columns {
    ($($own:ty => $stored:ty, $write:expr, $read:expr;)*) => {$(
        impl Column for $own {
            type Stored = $stored;

            fn stored(&self) -> $stored {
                let write: fn(&Self) -> $stored = $write;
                write(self)
            }

            fn read(stored: $stored) -> Self {
                let read: fn($stored) -> Self = $read;
                read(stored)
            }
        }
    )*};
}

columns! {
    bool => bool, |own| *own, |stored| stored;
    u64 => i64, |own| i64::try_from(*own).unwrap_or(i64::MAX), |stored| stored as u64;
    usize => i64, |own| (*own as u64).stored(), |stored| stored as usize;
    Vec<u8> => Vec<u8>, Clone::clone, |stored| stored;
    String => Vec<u8>, |own| own.as_bytes().into(), |stored| String::from_utf8_lossy(&stored).into();
    Arc<str> => Vec<u8>, |own| own.as_bytes().into(), |stored| String::from_utf8_lossy(&stored).into();
    SessionId => Vec<u8>, |own| own.0.into(), |stored| Self(stored.try_into().unwrap_or_default());
    SandboxId => Vec<u8>, |own| own.0.into(), |stored| Self(stored.try_into().unwrap_or_default());
    FolderId => Vec<u8>, |own| own.0.into(), |stored| Self(stored.try_into().unwrap_or_default());
    NodeId => Vec<u8>, |own| own.0.into(), |stored| Self(stored.try_into().unwrap_or_default());
}

impl<T: Column> Column for Option<T> {
    type Stored = Option<T::Stored>;

    fn stored(&self) -> Self::Stored {
        self.as_ref().map(T::stored)
    }

    fn read(stored: Self::Stored) -> Self {
        stored.map(T::read)
    }
}

impl<T: Column> Column for Vec<T> {
    type Stored = Vec<T::Stored>;

    fn stored(&self) -> Self::Stored {
        self.iter().map(T::stored).collect()
    }

    fn read(stored: Self::Stored) -> Self {
        stored.into_iter().map(T::read).collect()
    }
}

pub(crate) trait Fields {
    fn field<T: Column>(&self, name: &str) -> T;
}

impl Fields for Row {
    fn field<T: Column>(&self, name: &str) -> T {
        T::read(self.get(name))
    }
}
