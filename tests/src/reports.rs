//! What `bellows stress` and `bellows bench` print.

use std::process::{Command, Stdio};

use serde_json::Value;

/// Runs a command, and returns its exit status and its output.
#[track_caller]
pub fn json_of(command: &mut Command) -> (i32, Value) {
    let done = command.stdin(Stdio::null()).output().unwrap();
    let said = || format!("{command:?} said: {}", String::from_utf8_lossy(&done.stderr));
    let document = serde_json::from_slice(&done.stdout).unwrap_or_else(|_| panic!("{}", said()));
    (done.status.code().unwrap(), document)
}

/// A stress run that passed, with exactly these operations beside writes and checks.
#[track_caller]
pub fn assert_passed((status, report): &(i32, Value), kind: &str, operations: &str) {
    assert!(*status == 0 && report["passed"] == true && report["kind"] == kind, "{report:#}");
    let all = report["operations"].as_array().unwrap();
    let names: Vec<_> = all.iter().map(|operation| operation["name"].as_str().unwrap()).collect();
    assert_eq!(names.join(" "), format!("write check {operations}"));
    for operation in all {
        let [count, p50, p99, max] =
            ["count", "p50_us", "p99_us", "max_us"].map(|name| operation[name].as_f64().unwrap());
        assert!(count > 0.0 && 0.0 < p50 && p50 <= p99 && p99 <= max, "{operation}");
    }
    assert!(["audits", "faults", "freed_bytes"].iter().all(|name| report[name].as_u64() > Some(0)), "{report:#}");
}

/// A stress run that found damage at an address. Returns the operations that it shows for that.
#[track_caller]
pub fn assert_caught((status, report): &(i32, Value)) -> String {
    let failure = &report["failure"];
    assert!(*status == 1 && report["passed"] == false && failure["address"].is_string(), "{report:#}");
    let cause = failure["cause"].as_str().unwrap();
    assert!(cause.contains("and should be") || cause.starts_with("at rest, "), "{cause}");
    failure["history"].to_string()
}

/// The rows of a benchmark that ran without an error.
pub struct Rows(pub Vec<Value>);

impl Rows {
    /// Also checks that each row has its fields, and that its ratio follows from them.
    #[track_caller]
    pub fn new((status, document): &(i32, Value)) -> Self {
        assert_eq!((*status, &document["errors"]), (0, &Value::Array(Vec::new())));
        let rows = document["rows"].as_array().unwrap().clone();
        for row in &rows {
            let fields = ["name", "kind", "value", "unit", "baseline", "ratio", "vcpus", "index", "samples"];
            // An index may share no line at all.
            let is_figure = row["value"].as_f64() > Some(0.0) || (row["value"] == 0.0 && row["unit"] == "lines/op");
            assert!(fields.iter().all(|name| row.get(name).is_some()) && is_figure, "{row}");
            if let [Some(value), Some(baseline), Some(ratio)] =
                ["value", "baseline", "ratio"].map(|name| row[name].as_f64())
            {
                let expected = if row["better"] == "higher" { value / baseline } else { baseline / value };
                assert!((ratio - expected).abs() <= 1e-9 * expected, "{row}");
            }
        }
        Self(rows)
    }

    /// A figure of the last row with this name.
    #[track_caller]
    pub fn figure(&self, row: &str, name: &str) -> f64 {
        let found = self.0.iter().rfind(|found| found["name"] == row).unwrap_or_else(|| panic!("no row {row}"));
        found[name].as_f64().unwrap_or_else(|| panic!("no {name} in {found}"))
    }
}
