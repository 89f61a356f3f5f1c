//! Conversions between in-memory types and the records that state files hold.
//!
//! A record lists its fields explicitly, in their stored order. Adding, renaming or reordering the
//! fields of the in-memory type therefore never changes the file format. Editing a record does: it
//! needs a new section version and a migration.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use smallvec::SmallVec;
use thin_vec::ThinVec;

use crate::types::address::{Addr, Identity, Mac};
use crate::types::device_id::DeviceId;
use crate::types::time::Time;

/// A type that is saved as a separate record type.
pub trait Persist: Sized {
    /// The stored form.
    type Record: Serialize + DeserializeOwned;

    /// Copies the saved fields into a record.
    fn to_record(&self) -> Self::Record;

    /// Builds a value from a record. Fields that are not saved get their defaults.
    fn from_record(record: Self::Record) -> Self;
}

/// The record type of `T`.
pub type RecordOf<T> = <T as Persist>::Record;

/// Declares the record of a struct and implements [`Persist`] for the struct. A trailing
/// `..expression` supplies the fields that are not saved.
macro_rules! persist_struct {
    ($type:ty => $record:ident { $($field:ident: $field_type:ty,)* $(..$rest:expr)? }) => {
        #[doc = concat!("The stored form of `", stringify!($type), "`.")]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $record {
            $(pub(crate) $field: $crate::types::record::RecordOf<$field_type>,)*
        }

        impl $crate::types::record::Persist for $type {
            type Record = $record;

            fn to_record(&self) -> $record {
                $record { $($field: <$field_type as $crate::types::record::Persist>::to_record(&self.$field),)* }
            }

            #[allow(unused_variables, reason = "a record may have no fields")]
            fn from_record(record: $record) -> Self {
                Self {
                    $($field: <$field_type as $crate::types::record::Persist>::from_record(record.$field),)*
                    $(..$rest)?
                }
            }
        }
    };
}
pub(crate) use persist_struct;

/// Declares the record of a fieldless enum. Variants are stored by their position in this list,
/// so a new variant goes at its end.
macro_rules! persist_enum {
    ($type:ty => $record:ident { $($variant:ident,)* }) => {
        #[doc = concat!("The stored form of `", stringify!($type), "`.")]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub enum $record {
            $(#[doc = stringify!($variant)] $variant,)*
        }

        impl $crate::types::record::Persist for $type {
            type Record = $record;

            fn to_record(&self) -> $record {
                match self {
                    $(Self::$variant => $record::$variant,)*
                }
            }

            #[allow(unused_variables, reason = "a record may have no fields")]
            fn from_record(record: $record) -> Self {
                match record {
                    $($record::$variant => Self::$variant,)*
                }
            }
        }
    };
}
pub(crate) use persist_enum;

/// Implements [`Persist`] for value types whose serialized form is fixed.
macro_rules! persist_value {
    ($($type:ty),*) => {$(
        impl Persist for $type {
            type Record = Self;

            fn to_record(&self) -> Self {
                Clone::clone(self)
            }

            fn from_record(record: Self) -> Self {
                record
            }
        }
    )*};
}
persist_value!(
    (),
    (u64, u32, u32),
    bool,
    u8,
    u16,
    u32,
    u64,
    i32,
    f32,
    f64,
    String,
    Box<str>,
    Duration
);
persist_value!(Addr, Mac, Identity, DeviceId, Time, nalgebra::SVector<f32, 4>, nalgebra::SVector<f64, 7>);

/// Implements [`Persist`] for sequences, which are all stored as a `Vec`.
macro_rules! persist_sequence {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<T: Persist, $($generics)*> Persist for $type {
            type Record = Vec<T::Record>;

            fn to_record(&self) -> Self::Record {
                self.iter().map(T::to_record).collect()
            }

            fn from_record(record: Self::Record) -> Self {
                record.into_iter().map(T::from_record).collect()
            }
        }
    )*};
}
persist_sequence!([] Vec<T>, [] ThinVec<T>, [const N: usize] SmallVec<T, N>);

impl<T: Persist> Persist for Option<T> {
    type Record = Option<T::Record>;

    fn to_record(&self) -> Self::Record {
        self.as_ref().map(T::to_record)
    }

    fn from_record(record: Self::Record) -> Self {
        record.map(T::from_record)
    }
}

impl<T: Persist> Persist for Box<T> {
    type Record = T::Record;

    fn to_record(&self) -> Self::Record {
        T::to_record(self)
    }

    fn from_record(record: Self::Record) -> Self {
        Self::new(T::from_record(record))
    }
}

impl<T: Persist, const N: usize> Persist for [T; N]
where
    [T::Record; N]: Serialize + DeserializeOwned,
{
    type Record = [T::Record; N];

    fn to_record(&self) -> Self::Record {
        self.each_ref().map(T::to_record)
    }

    fn from_record(record: Self::Record) -> Self {
        record.map(T::from_record)
    }
}

impl<A: Persist, B: Persist> Persist for (A, B) {
    type Record = (A::Record, B::Record);

    fn to_record(&self) -> Self::Record {
        (self.0.to_record(), self.1.to_record())
    }

    fn from_record((first, second): Self::Record) -> Self {
        (A::from_record(first), B::from_record(second))
    }
}

impl<K: Persist + Ord, V: Persist> Persist for BTreeMap<K, V> {
    type Record = Vec<(K::Record, V::Record)>;

    fn to_record(&self) -> Self::Record {
        self.iter()
            .map(|(key, value)| (key.to_record(), value.to_record()))
            .collect()
    }

    fn from_record(record: Self::Record) -> Self {
        record.into_iter().map(<(K, V)>::from_record).collect()
    }
}
