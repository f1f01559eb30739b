//! The values of `--index`.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use crate::config::Index;

fn names() -> impl Iterator<Item = PossibleValue> {
    Index::ALL.iter().map(|index| PossibleValue::new(index.name()).help(index.about()))
}

pub(super) fn one() -> impl TypedValueParser<Value = Index> {
    PossibleValuesParser::new(names()).map(|name| Index::named(&name).expect("it is one of the names"))
}

/// `None` stands for all.
pub(super) fn one_or_all() -> impl TypedValueParser<Value = Option<Index>> {
    PossibleValuesParser::new(names().chain([PossibleValue::new("all").help("Every one")]))
        .map(|name| Index::named(&name))
}
