//! Rows as text.

use std::fmt;

use super::Row;

/// The titles of [`Row::cells`].
pub(super) const COLUMNS: [&str; 11] =
    ["row", "index", "kind", "vCPUs", "value", "unit", "baseline", "ratio", "faults/op", "reclaimer", "target"];

/// The line above the rows.
pub const TABLE_HEAD: Line<&str> = Line(COLUMNS);

/// A line of the terminal's table.
pub struct Line<T>([T; 11]);

impl<T: fmt::Display> fmt::Display for Line<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [row, index, kind, vcpus, value, unit, baseline, ratio, faults, load, target] = &self.0;
        let line = format!(
            "{row:<39}{index:<14}{kind:<13}{vcpus:>5}{value:>10} {unit:<10}{baseline:>9}{ratio:>9}{faults:>10}{load:>10}  {target}"
        );
        f.write_str(line.trim_end())
    }
}

/// Three digits, with a prefix for thousands and millions.
pub(super) fn short(value: f64) -> String {
    let (scale, prefix) =
        [(1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter().find(|unit| value >= unit.0).unwrap_or((1.0, ""));
    let value = value / scale;
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 5.0) as usize } else { 0 };
    format!("{value:.decimals$}{prefix}")
}

impl Row {
    pub(super) fn cells(&self) -> [String; 11] {
        let detail = |name| self.details.get(name).copied();
        let verdict = |(target, met)| format!("{target} {}", if met { "met" } else { "MISSED" });
        [
            detail("extents").map_or(self.name.clone(), |extents| format!("{} at {}", self.name, extents)),
            self.index.map(|index| index.to_string()).unwrap_or_default(),
            self.kind.to_string(),
            format!("{}{}", self.vcpus, if self.oversubscribed { "*" } else { " " }),
            short(self.value),
            self.unit.clone(),
            self.baseline.map(short).unwrap_or_default(),
            self.ratio.map(|ratio| short(ratio) + "×").unwrap_or_default(),
            detail("faults_per_op").map(short).unwrap_or_default(),
            detail("reclaimer_load").map(|load| format!("{:.0}%", load * 100.0)).unwrap_or_default(),
            self.target.as_ref().zip(self.met).map(verdict).unwrap_or_default(),
        ]
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Line(self.cells()).fmt(f)
    }
}

/// What a reader of these rows needs to know, a sentence at a time.
pub fn table_notes(rows: &[Row]) -> Vec<String> {
    let mut baselines = Vec::<(&str, Vec<&str>)>::new();
    for (row, name) in rows.iter().filter_map(|row| Some((row, row.baseline_name.as_deref()?))) {
        // A variant is named only where its baseline is not its benchmark's.
        let is_own = |other: &Row| other.name == row.benchmark() && other.baseline_name == row.baseline_name;
        let user = if rows.iter().any(is_own) { row.benchmark() } else { &row.name };
        match baselines.iter_mut().find(|known| known.0 == name) {
            Some((_, users)) if users.contains(&user) => {}
            Some((_, users)) => users.push(user),
            None => baselines.push((name, vec![user])),
        }
    }
    let mut notes = vec!["A ratio above 1 means that the row is better than its baseline.".to_owned()];
    notes.extend(baselines.into_iter().map(|(name, users)| format!("Baseline of {}: {name}.", users.join(", "))));
    if rows.iter().any(|row| row.details.contains_key("reclaimer_load")) {
        notes.push(
            "Reclaimer: the time spent in discards, as a share of the measured time. Above 100% it could not keep up."
                .into(),
        );
    }
    if rows.iter().any(|row| row.oversubscribed) {
        notes.push(
            "* More threads than cores, busy pagers and reclaimer included: they may have waited for each other."
                .into(),
        );
    }
    notes
}

#[cfg(test)]
mod tests {
    #[test]
    fn figures_keep_three_digits() {
        let shown = [0.0, 0.00412, 0.5, 12.34, 999.0, 1234.0, 25.4e6].map(super::short);
        assert_eq!(shown, ["0", "0.00412", "0.500", "12.3", "999", "1.23k", "25.4M"]);
    }
}
