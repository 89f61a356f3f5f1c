//! Chart geometry, in percent of the plot area. The style sheet sets sizes and colors, so a chart
//! fits any width and color scheme.

use std::fmt::Write;
use std::ops::Range;

use crate::check::PlotData;
use crate::config;
use crate::engine::{DeviceMetrics, StreamView};
use crate::types::text::format_number;

/// A polyline or polygon.
pub struct Shape {
    pub class: &'static str,
    pub points: String,
}

pub struct LineChart {
    /// The text alternative.
    pub description: String,
    pub shapes: Vec<Shape>,
    pub y_max: String,
    pub y_min: String,
    /// The range of a time axis, in Unix seconds.
    pub time_range: Option<Range<f64>>,
}

fn to_percent(value: f64, range: &Range<f64>) -> f64 {
    100.0 * ((value - range.start) / (range.end - range.start)).clamp(0.0, 1.0)
}

/// Returns the range of the finite `values`, with a margin.
fn find_range(values: impl Iterator<Item = f32>) -> Range<f64> {
    let values = Vec::from_iter(values.filter(|value| value.is_finite()).map(f64::from));
    let low = values.iter().copied().reduce(f64::min).unwrap_or(0.0);
    let high = values.iter().copied().reduce(f64::max).unwrap_or(1.0);
    let margin = (0.1 * (high - low)).max(high.abs() * 1e-3).max(1e-6);
    low - margin..high + margin
}

struct Axes {
    x: Range<f64>,
    y: Range<f64>,
}

impl Axes {
    fn draw_shape(
        &self,
        class: &'static str,
        points: impl IntoIterator<Item = (f64, f64)>,
    ) -> Shape {
        let mut text = String::new();
        for (x, y) in points.into_iter().filter(|(_, y)| y.is_finite()) {
            let _ = write!(
                text,
                "{:.2},{:.2} ",
                to_percent(x, &self.x),
                100.0 - to_percent(y, &self.y)
            );
        }
        Shape {
            class,
            points: text,
        }
    }

    fn draw_band(&self, class: &'static str, low: f64, high: f64) -> Shape {
        let Range { start, end } = self.x;
        self.draw_shape(
            class,
            [(start, low), (end, low), (end, high), (start, high)],
        )
    }

    fn draw_series(&self, class: &'static str, values: &[f32]) -> Shape {
        let points = values.iter().enumerate();
        self.draw_shape(
            class,
            points.map(|(index, value)| (index as f64, f64::from(*value))),
        )
    }

    fn build_chart(&self, description: String, shapes: Vec<Shape>) -> LineChart {
        LineChart {
            description,
            shapes,
            y_max: format_number(self.y.end as f32),
            y_min: format_number(self.y.start as f32),
            time_range: None,
        }
    }
}

/// Draws a trust score up to `now`, over the ranges below the two thresholds.
pub fn draw_trust(
    history: &[(f64, f32)],
    current: f32,
    now: f64,
    thresholds: &config::Trust,
) -> LineChart {
    let start = history.first().map_or(now, |point| point.0).min(now - 60.0);
    let axes = Axes {
        x: start..now,
        y: 0.0..1.0,
    };
    let mut steps: Vec<(f64, f64)> = Vec::new();
    for &(time, trust) in history.iter().chain([&(now, current)]) {
        steps.extend(steps.last().map(|&(_, previous)| (time, previous)));
        steps.push((time, trust.into()));
    }
    let shapes = vec![
        axes.draw_band("band critical", 0.0, thresholds.quarantine_below),
        axes.draw_band(
            "band warning",
            thresholds.quarantine_below,
            thresholds.suspect_below,
        ),
        axes.draw_shape("line", steps),
    ];
    LineChart {
        time_range: Some(start..now),
        ..axes.build_chart(format!("Trust over time, now {current:.2}"), shapes)
    }
}

/// Draws the series behind a finding.
pub fn draw_finding(plot: &PlotData) -> LineChart {
    let axes = Axes {
        x: 0.0..plot.observed.len().max(2) as f64 - 1.0,
        y: find_range(plot.observed.iter().chain(&plot.expected).copied()),
    };
    let shapes = vec![
        axes.draw_series("line expected", &plot.expected),
        axes.draw_series("line observed", &plot.observed),
    ];
    axes.build_chart(plot.caption.to_string(), shapes)
}

/// Draws a stream's latest readings over the range of its peers' current ones.
pub fn draw_readings(stream: &StreamView) -> LineChart {
    let peer_range = stream
        .peers
        .iter()
        .flat_map(|peers| [peers.low, peers.high]);
    let axes = Axes {
        x: 0.0..stream.recent.len().max(2) as f64 - 1.0,
        y: find_range(stream.recent.iter().copied().chain(peer_range)),
    };
    let mut shapes = Vec::new();
    if let Some(peers) = &stream.peers {
        shapes.push(axes.draw_band("band peers", peers.low.into(), peers.high.into()));
        shapes.push(axes.draw_shape(
            "line expected",
            [axes.x.start, axes.x.end].map(|x| (x, peers.median.into())),
        ));
    }
    shapes.push(axes.draw_series("line", &stream.recent));
    axes.build_chart(
        format!("The latest {} readings", stream.recent.len()),
        shapes,
    )
}

pub struct Dot {
    pub x: f64,
    pub y: f64,
    /// The index of the color, or `None` without a group.
    pub color: Option<u8>,
    pub is_highlighted: bool,
}

/// Each device's usual packets per window (x) and bytes per packet (y), on logarithmic axes.
pub struct ScatterChart {
    pub dots: Vec<Dot>,
    pub x_labels: [String; 2],
    pub y_labels: [String; 2],
}

pub fn draw_peer_groups(devices: &[&DeviceMetrics], suspect_below: f64) -> ScatterChart {
    const COLOR_COUNT: u8 = 6;
    let get_logarithm =
        |metrics: &DeviceMetrics, axis: usize| metrics.traffic[axis].max(1.0).log10();
    let [x, y] =
        [0, 1].map(|axis| find_range(devices.iter().map(|metrics| get_logarithm(metrics, axis))));
    let build_dot = |metrics: &&DeviceMetrics| Dot {
        x: to_percent(get_logarithm(metrics, 0).into(), &x),
        y: 100.0 - to_percent(get_logarithm(metrics, 1).into(), &y),
        color: metrics.group.map(|group| group % COLOR_COUNT),
        is_highlighted: f64::from(metrics.trust) < suspect_below,
    };
    let format_labels = |range: &Range<f64>| {
        [range.start, range.end].map(|logarithm| format_number(10_f32.powf(logarithm as f32)))
    };
    ScatterChart {
        dots: devices.iter().map(build_dot).collect(),
        x_labels: format_labels(&x),
        y_labels: format_labels(&y),
    }
}
