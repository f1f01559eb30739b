//! The report as one page that needs nothing else.

use std::fmt::Write;

use anyhow::Result;

use guest_mm::index::Design;

use super::chart::{Curve, Point, svg};
use super::table::COLUMNS;
use super::{CATALOGUE, Document, Method, Row, Sweep, table_notes};

const HEAD: &str = include_str!("head.html");
const METHOD: &str = include_str!("method.html");

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn work(row: &Row) -> &'static str {
    CATALOGUE.iter().find(|entry| entry.name == row.benchmark()).map_or("", |entry| entry.work)
}

/// Where a row lies on its curve, if it is on one.
fn position(row: &Row) -> Option<(&'static str, f64)> {
    let entry = CATALOGUE.iter().find(|entry| entry.name == row.benchmark())?;
    let has_curve = match entry.method {
        Method::Sweep(_) => Sweep::is_on_the_curve(row),
        Method::Rivals(_) => !["index-query-contended", "index-size", "index-choice"].contains(&entry.name),
        _ => entry.is_traced_curve(),
    };
    match row.details.get("extents") {
        Some(&extents) => Some(("extents", extents)),
        None => has_curve.then_some(("vCPUs", row.vcpus as f64)),
    }
}

/// The items with equal keys together, in the order in which the keys first appear.
fn grouped<'r, Key: PartialEq>(
    rows: impl IntoIterator<Item = &'r Row>,
    key: impl Fn(&'r Row) -> Key,
) -> Vec<Vec<&'r Row>> {
    let mut groups = Vec::<Vec<&Row>>::new();
    for row in rows {
        match groups.iter_mut().find(|group| key(group[0]) == key(row)) {
            Some(group) => group.push(row),
            None => groups.push(vec![row]),
        }
    }
    groups
}

fn curves(rows: &[&Row]) -> Vec<Curve> {
    let series = grouped(rows.iter().copied(), |row| (&row.name, row.index));
    // A curve is named after whatever tells it from the others.
    let name = |row: &Row| {
        let index = row.index.filter(|_| rows.iter().any(|other| other.index != row.index)).map(Design::name);
        let variant = row.name.split_once('/').filter(|_| rows.iter().any(|other| other.name != row.name));
        let parts = Vec::from_iter(index.into_iter().chain(variant.map(|parts| parts.1)));
        if parts.is_empty() { "Bellows".into() } else { parts.join(", ") }
    };
    let point = |row: &Row, y, samples: &[f64]| {
        Some(Point { x: position(row)?.1, y, samples: samples.into(), oversubscribed: row.oversubscribed })
    };
    let mut curves = Vec::from_iter(series.iter().enumerate().map(|(position, rows)| Curve {
        name: name(rows[0]),
        position: Some(position),
        points: rows.iter().filter_map(|row| point(row, row.value, &row.samples)).collect(),
    }));
    curves.extend(rows[0].baseline_name.as_ref().map(|name| Curve {
        name: format!("baseline: {name}"),
        position: None,
        points: series[0].iter().filter_map(|row| point(row, row.baseline?, &row.baseline_samples)).collect(),
    }));
    curves
}

fn table(page: &mut String, rows: &[&Row]) -> Result<()> {
    writeln!(page, "<div class=scroll><table><tr>{}</tr>", COLUMNS.map(|title| format!("<th>{title}</th>")).concat())?;
    for row in rows {
        let lost = row.met == Some(false) || (row.met.is_none() && row.ratio.is_some_and(|ratio| ratio < 1.0));
        let cells = row.cells().map(|cell| format!("<td>{}</td>", escape(&cell))).concat();
        writeln!(page, "<tr{}>{cells}</tr>", if lost { " class=lost" } else { "" })?;
    }
    Ok(writeln!(page, "</table></div>")?)
}

fn figure(page: &mut String, rows: &[&Row], title: &str, x_title: &str) -> Result<()> {
    let (first, curves) = (rows[0], curves(rows));
    let better = format!("{:?} is better", first.better);
    writeln!(page, "<figure><h3>{} <span class=kind>{}</span></h3>", escape(title), first.kind)?;
    writeln!(page, "<p>{}. {better}.</p>{}<figcaption>", escape(work(first)), svg(&curves, x_title, &first.unit)?)?;
    for curve in &curves {
        let (plotters::style::RGBColor(red, green, blue), name) = (curve.colour(), escape(&curve.name));
        let line = if curve.position.is_none() { "dashed" } else { "solid" };
        writeln!(page, "<span><i style=\"border-top: 3px {line} rgb({red},{green},{blue})\"></i>{name}</span>")?;
    }
    // A rate that comes from skipping faults must not be read without that fact.
    if let Some(last) = rows
        .iter()
        .rfind(|row| (&row.name, row.index) == (&first.name, first.index) && row.details.contains_key("reclaimer_load"))
    {
        let [.., faults, load, _] = last.cells();
        writeln!(
            page,
            "<p>{} at {} vCPUs: {faults} trapped faults per operation, reclaimer load {load}.</p>",
            curves[0].name, last.vcpus
        )?;
    }
    Ok(writeln!(page, "</figcaption></figure>")?)
}

/// How many targets hold, and those that do not.
fn summary(page: &mut String, rows: &[Row]) -> Result<()> {
    let (met, missed): (Vec<_>, Vec<_>) =
        rows.iter().filter(|row| row.met.is_some()).partition(|row| row.met == Some(true));
    if met.is_empty() && missed.is_empty() {
        return Ok(());
    }
    writeln!(
        page,
        "<h2>Summary</h2>\n<p>This run meets {} of {} targets.</p>\n<ul>",
        met.len(),
        met.len() + missed.len()
    )?;
    for row in missed {
        let [name, _, kind, vcpus, value, unit, _, ratio, ..] = row.cells();
        let beside = row.baseline_name.as_ref().map(|baseline| format!(", or {ratio} beside {baseline}"));
        let (beside, target) = (beside.unwrap_or_default(), row.target.as_deref().unwrap_or_default());
        let text =
            format!("{name} ({kind}; vCPUs: {}) gives {value} {unit}{beside}. Its target is {target}.", vcpus.trim());
        writeln!(page, "<li class=lost>{}</li>", escape(&text))?;
    }
    Ok(writeln!(page, "</ul>")?)
}

/// The page.
pub fn html(document: &Document) -> Result<String> {
    let Document { version, optimized, command, settings, host, rows, errors } = document;
    let mut page = format!("{HEAD}<h1>Bellows {}: benchmarks</h1>\n", escape(version));
    writeln!(page, "<p>{}<br><code>{}</code></p>", escape(&host.to_string()), escape(command))?;
    let unoptimized = (!optimized).then(|| "This is a debug build, so its times mean little.".to_owned());
    for warning in unoptimized.iter().chain(errors) {
        writeln!(page, "<p class=lost>{}</p>", escape(warning))?;
    }
    let (mut swept, single): (Vec<_>, Vec<_>) = rows.iter().partition(|row| position(row).is_some());
    swept.sort_by_key(|row| row.details.contains_key("extents"));
    summary(&mut page, rows)?;
    if !swept.is_empty() {
        page += "<h2>Curves</h2>\n<p>A point is a median, and its bar spans the runs. A hollow point had more threads than cores. On a logarithmic axis, zero lies on the floor.</p>\n<div class=charts>\n";
        // Each operation of `growth` has a baseline of its own, and so a chart.
        let title =
            |row: &Row| String::from(if row.details.contains_key("extents") { &row.name } else { row.benchmark() });
        for rows in grouped(swept.iter().copied(), |row| (title(row), row.kind)) {
            figure(&mut page, &rows, &title(rows[0]), position(rows[0]).unwrap_or_default().0)?;
        }
        page += "</div>\n";
    }
    page += "<h2>Tables</h2>\n";
    let tables =
        [("Single figures", &single), ("The figures of the curves, with faults and the reclaimer's load", &swept)];
    for (title, rows) in tables.into_iter().filter(|(_, rows)| !rows.is_empty()) {
        // Without curves there is nothing else to read.
        writeln!(page, "<details{}><summary>{title}</summary>", if swept.is_empty() { " open" } else { "" })?;
        table(&mut page, rows)?;
        page += "</details>\n";
    }
    let pinned = if settings.across_sockets {
        "bound to processors, on all sockets in turn and second threads of a core last"
    } else if settings.pin {
        "bound to processors, socket by socket and second threads of a core last"
    } else {
        "left to the scheduler"
    };
    writeln!(
        page,
        "<h2>Method</h2>\n<p>Runs for each figure: {}. Each lasts at least {} s, unless its work is fixed. vCPU threads were {pinned}.</p>",
        settings.repeat, settings.seconds
    )?;
    page += METHOD;
    let works =
        grouped(single, Row::benchmark).into_iter().map(|rows| format!("{}: {}.", rows[0].benchmark(), work(rows[0])));
    let items = works.chain(table_notes(rows)).map(|note| format!("<li>{}</li>\n", escape(&note)));
    writeln!(page, "<ul>\n{}</ul>", items.collect::<String>())?;
    writeln!(
        page,
        "<h2>Machine</h2>\n<p>{}.</p><p>Kernel features: {}.</p>",
        escape(&host.to_string()),
        escape(&host.features)
    )?;
    writeln!(
        page,
        "<p>Transparent huge pages: {}. Baselines on mmap get them only with \"always\".</p>",
        escape(&host.transparent_hugepage)
    )?;
    Ok(page + "</body></html>\n")
}
