//! Curves as SVG.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::table::short;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(170, 160, 20),
    RGBColor(213, 94, 0),
];
const BASELINE: RGBColor = RGBColor(90, 90, 90);

pub(super) struct Point {
    pub(super) x: f64,
    pub(super) y: f64,
    pub(super) samples: Vec<f64>,
    /// Drawn hollow.
    pub(super) oversubscribed: bool,
}

pub(super) struct Curve {
    pub(super) name: String,
    /// Among the curves of its chart. `None` for the baseline.
    pub(super) position: Option<usize>,
    pub(super) points: Vec<Point>,
}

impl Curve {
    /// Once all are used they come again, darker each time.
    pub(super) fn colour(&self) -> RGBColor {
        let Some(position) = self.position else { return BASELINE };
        let RGBColor(red, green, blue) = COLOURS[position % COLOURS.len()];
        let shade = |part: u8| (usize::from(part) * 2 / (2 + position / COLOURS.len())) as u8;
        RGBColor(shade(red), shade(green), shade(blue))
    }
}

/// The x axis is logarithmic. So is the y axis, where the curves lie too far apart for a linear one.
pub(super) fn svg(curves: &[Curve], x_title: &str, unit: &str) -> Result<String> {
    let points = || curves.iter().flat_map(|curve| &curve.points);
    let span = |values: &mut dyn Iterator<Item = f64>| {
        values.fold((f64::MAX, 0f64), |(low, high), v| (low.min(v), high.max(v)))
    };
    let (low, high) = span(&mut points().flat_map(|point| point.samples.iter().copied()).filter(|&y| y > 0.0));
    let logarithmic = high > 50.0 * low;
    // Zero has no logarithm, and lies on the floor.
    let y = |value: f64| if logarithmic { value.log10().max(low.log10().floor()) } else { value };
    let y_range = if logarithmic { y(low).floor()..y(high).ceil() } else { 0.0..high.max(f64::MIN_POSITIVE) * 1.05 };
    let mut xs: Vec<_> = points().map(|point| point.x.log2()).collect();
    xs.sort_by(f64::total_cmp);
    xs.dedup();
    let margin = ((xs[xs.len() - 1] - xs[0]) * 0.06).max(0.05);

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (520, 320)).into_drawing_area();
    let decades = y_range.end - y_range.start;
    let mut chart = ChartBuilder::on(&area)
        .margin(12)
        .x_label_area_size(40)
        .y_label_area_size(72)
        .build_cartesian_2d(xs[0] - margin..xs[xs.len() - 1] + margin, y_range.clone())?;
    let font = ("sans-serif", 16);
    chart
        .configure_mesh()
        .disable_x_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .x_labels(0)
        .y_labels(if logarithmic { decades as usize + 1 } else { 6 })
        .y_label_formatter(&|&value| plain(if logarithmic { 10f64.powf(value) } else { value }))
        .label_style(font)
        .x_desc(x_title)
        .y_desc(if logarithmic { format!("{unit}, logarithmic") } else { unit.into() })
        .draw()?;
    let centred = TextStyle::from(font).pos(Pos::new(HPos::Center, VPos::Top));
    for &x in &xs {
        let (left, top) = chart.backend_coord(&(x, y_range.start));
        area.draw_text(&plain(x.exp2().round()), &centred, (left, top + 8))?;
    }
    // The first curve is the full design's, and goes on top.
    for (position, curve) in curves.iter().enumerate().rev() {
        let (colour, at) = (curve.colour(), |point: &Point| (point.x.log2(), y(point.y)));
        let line = colour.stroke_width(if position == 0 { 3 } else { 1 });
        if curve.position.is_none() {
            chart.draw_series(DashedLineSeries::new(curve.points.iter().map(at), 6, 4, line))?;
        } else {
            chart.draw_series(LineSeries::new(curve.points.iter().map(at), line))?;
        }
        chart.draw_series(curve.points.iter().map(|point| {
            let (low, high) = span(&mut point.samples.iter().copied());
            PathElement::new([low, high].map(|value| (point.x.log2(), y(value))), colour.mix(0.6))
        }))?;
        let style = |point: &Point| if point.oversubscribed { colour.stroke_width(1) } else { colour.filled() };
        chart.draw_series(curve.points.iter().map(|point| Circle::new(at(point), 4, style(point))))?;
    }
    area.present()?;
    drop((chart, area));
    Ok(svg)
}

/// Without trailing zeros.
fn plain(value: f64) -> String {
    let text = short(value);
    let (digits, prefix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    format!(
        "{}{prefix}",
        if digits.contains('.') { digits.trim_end_matches('0').trim_end_matches('.') } else { digits }
    )
}
