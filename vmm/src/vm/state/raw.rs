//! Structures of KVM's ABI, which never change, as strings of their bytes in hexadecimal.

use std::any::type_name;

use serde::de::Error;
use serde::{Deserializer, Serializer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) fn serialize<T: IntoBytes + Immutable + ?Sized, S: Serializer>(value: &T, to: S) -> Result<S::Ok, S::Error> {
    hex::serialize(value.as_bytes(), to)
}

fn read<T: FromBytes, E: Error>(bytes: &[u8]) -> Result<T, E> {
    let name = type_name::<T>().rsplit("::").next().unwrap_or_default();
    T::read_from_bytes(bytes)
        .map_err(|_| E::custom(format_args!("a {name} has {} bytes, and not {}", size_of::<T>(), bytes.len())))
}

pub(super) fn deserialize<'de, T: FromBytes, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
    read(&hex::deserialize::<_, Vec<u8>>(from)?)
}

/// One whose field may be absent.
pub(super) mod optional {
    use super::*;

    pub(crate) fn serialize<T: IntoBytes + Immutable, S: Serializer>(
        value: &Option<T>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        super::serialize(value.as_slice(), to)
    }

    pub(crate) fn deserialize<'de, T: FromBytes, D: Deserializer<'de>>(from: D) -> Result<Option<T>, D::Error> {
        super::deserialize(from).map(Some)
    }
}

/// Several of them in one string.
pub(super) mod list {
    use super::*;

    pub(crate) fn serialize<T: IntoBytes + Immutable, S: Serializer>(values: &[T], to: S) -> Result<S::Ok, S::Error> {
        super::serialize(values, to)
    }

    pub(crate) fn deserialize<'de, T: FromBytes, D: Deserializer<'de>>(from: D) -> Result<Vec<T>, D::Error> {
        hex::deserialize::<_, Vec<u8>>(from)?.chunks(size_of::<T>()).map(read).collect()
    }
}
