//! Recordings of real sensors, from CSV.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::cell::{self, DecimalMark};
use crate::protocol::quantity::{self, Description, StreamName, StreamRole, Unit};
use crate::types::text::sanitize_text;

const TIME_COLUMNS: [&str; 5] = ["timestamp", "time", "date", "datetime", "ts"];
const ID_COLUMNS: [&str; 5] = ["sensor", "device", "node", "mote", "room"];
/// A sensor with at most this many rows is ignored if another has `MIN_STRAY_RATIO` times as many.
const MAX_STRAY_ROWS: usize = 3;
const MIN_STRAY_RATIO: usize = 10;
const QUOTES: [char; 2] = ['"', '\''];

/// One sensor's recording.
#[derive(Debug, Default, PartialEq)]
pub struct Recording {
    /// The quantity of each column.
    pub columns: Vec<String>,
    /// Each column's standard deviation.
    pub deviations: Vec<f32>,
    /// Unix seconds, one for each row, or none at all.
    pub times: Vec<f64>,
    /// Row by row, in base units. A missing reading is NaN.
    values: Vec<f32>,
    row_count: usize,
}

/// The meaning of a file's columns.
struct Header {
    /// In lower case.
    names: Vec<String>,
    id_columns: Vec<usize>,
    time_column: Option<usize>,
    reading_columns: Vec<(usize, Description)>,
}

impl Header {
    fn parse(record: &csv::StringRecord) -> Result<Self> {
        let names = Vec::from_iter(
            record
                .iter()
                .map(|name| name.trim_matches(QUOTES).to_lowercase()),
        );
        let mut header = Self {
            id_columns: Vec::new(),
            time_column: names
                .iter()
                .position(|name| TIME_COLUMNS.contains(&name.as_str())),
            reading_columns: Vec::new(),
            names,
        };
        for (column, name) in header.names.iter().enumerate() {
            let description = quantity::describe_stream(
                StreamName {
                    field: name,
                    ..StreamName::default()
                },
                Unit::UNKNOWN,
            );
            let is_reading = match description.role {
                StreamRole::Unknown => false,
                StreamRole::Derived => description.quantity.get_tolerance() > 0.0,
                _ => true,
            };
            if name.ends_with("_id") || ID_COLUMNS.contains(&name.as_str()) {
                header.id_columns.push(column);
            } else if is_reading {
                header.reading_columns.push((column, description));
            }
        }
        ensure!(
            !header.reading_columns.is_empty(),
            "its first line names no known quantity; it needs a header with columns such as temperature, humidity or co2"
        );
        Ok(header)
    }

    /// Returns each reading column's quantity, with the column's index appended to a repeated one.
    fn get_quantity_names(&self) -> Vec<String> {
        let mut names: Vec<String> = Vec::new();
        for (index, (_, description)) in self.reading_columns.iter().enumerate() {
            let name = &description.peer_name;
            names.push(if names.contains(name) {
                format!("{name}{index}")
            } else {
                name.clone()
            });
        }
        names
    }
}

fn create_reader(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(text.as_bytes())
}

/// Calls `visit_row` with the line number and the cells of each row that is not empty.
fn read_rows(
    text: &str,
    delimiter: u8,
    column_count: usize,
    mut visit_row: impl FnMut(u64, &[&str]) -> Result<()>,
) -> Result<()> {
    let mut has_row_names = None;
    for record in create_reader(text, delimiter).records() {
        let record = record?;
        if record.iter().all(str::is_empty) {
            continue;
        }
        let line = record.position().map_or(0, csv::Position::line);
        // R writes row names first, and gives them no heading.
        let has_row_name = *has_row_names
            .get_or_insert(record.len() == column_count + 1 && !record[column_count].is_empty());
        let cells = Vec::from_iter(
            record
                .iter()
                .skip(has_row_name.into())
                .map(|cell| cell.trim_matches(QUOTES)),
        );
        let is_complete = cells
            .get(column_count..)
            .is_some_and(|extra| extra.iter().all(|cell| cell.is_empty()));
        ensure!(
            is_complete,
            "line {line} has {} fields, but the header has {column_count}",
            record.len()
        );
        visit_row(line, &cells)?;
    }
    Ok(())
}

/// Returns each reading column's decimal mark: the one that its own cells show, or else the one
/// that the file shows. A semicolon file in which no cell shows one has none.
fn detect_decimal_marks(
    text: &str,
    delimiter: u8,
    header: &Header,
) -> Result<Vec<Option<DecimalMark>>> {
    let mut marks = vec![None; header.reading_columns.len()];
    read_rows(text, delimiter, header.names.len(), |_, cells| {
        for (mark, (column, _)) in marks.iter_mut().zip(&header.reading_columns) {
            *mark = mark.or_else(|| DecimalMark::detect(cells[*column]));
        }
        Ok(())
    })?;
    let file_mark = marks
        .iter()
        .flatten()
        .next()
        .copied()
        .or((delimiter != b';').then_some(DecimalMark::Point));
    Ok(marks.into_iter().map(|mark| mark.or(file_mark)).collect())
}

/// Removes each sensor that has only a few rows beside long recordings, which is a mistyped id.
fn discard_stray_ids(recordings: &mut BTreeMap<String, Recording>) {
    let max_row_count = recordings
        .values()
        .map(|recording| recording.row_count)
        .max()
        .unwrap_or(0);
    recordings.retain(|id, recording| { let row_count = recording.row_count;
let is_stray = row_count <= MAX_STRAY_ROWS && row_count * MIN_STRAY_RATIO <= max_row_count;
if is_stray { let id = sanitize_text(id.as_bytes());
tracing::warn!("ignored sensor `{id}`, which has {row_count} rows while another has {max_row_count}; check its spelling"); }
!is_stray });
}

impl Recording {
    /// Returns one recording for each sensor that the id columns distinguish.
    ///
    /// The readings are the columns that name a known quantity, so labels are never among them.
    pub fn parse(text: &str) -> Result<Vec<Self>> {
        let first_line = text
            .lines()
            .find(|line| !line.trim().is_empty())
            .unwrap_or("");
        let delimiter = (*b"\t;,")
            .into_iter()
            .max_by_key(|&mark| first_line.matches(char::from(mark)).count())
            .unwrap_or(b',');
        let header = Header::parse(create_reader(text, delimiter).headers()?)?;
        let decimal_marks = detect_decimal_marks(text, delimiter, &header)?;
        let mut recordings: BTreeMap<String, Self> = BTreeMap::new();
        read_rows(text, delimiter, header.names.len(), |line, cells| {
            let id_words = header
                .id_columns
                .iter()
                .flat_map(|&column| cells[column].split_whitespace());
            let recording = recordings
                .entry(Vec::from_iter(id_words).join(" ").to_lowercase())
                .or_default();
            recording.row_count += 1;
            if let Some(column) = header.time_column {
                recording
                    .times
                    .push(cell::parse_time(cells[column]).with_context(|| format!("line {line}"))?);
            }
            for ((column, description), mark) in header.reading_columns.iter().zip(&decimal_marks) {
                let value = cell::parse_value(cells[*column], *mark)
                    .with_context(|| format!("line {line}, column {}", header.names[*column]))?;
                recording
                    .values
                    .push(description.unit.get_conversion().apply(value));
            }
            Ok(())
        })?;
        ensure!(!recordings.is_empty(), "it has no rows under its header");
        ensure!(
            !recordings.values().any(Self::has_day_numbers),
            "its times look like a spreadsheet's day numbers; save them as 2025-06-16 08:30:00"
        );
        discard_stray_ids(&mut recordings);
        let finish = |recording: Self| recording.finish(header.get_quantity_names());
        Ok(recordings.into_values().map(finish).collect())
    }

    /// Returns the number of rows.
    pub fn rows(&self) -> usize {
        self.row_count
    }

    /// Returns the values of the row at `index`.
    pub fn row(&self, index: usize) -> Option<&[f32]> {
        self.values.chunks_exact(self.columns.len()).nth(index)
    }

    /// Whether the times are days since 1900, between 1982 and 2064, at most about an hour apart.
    fn has_day_numbers(&self) -> bool {
        self.times.len() > 1
            && self
                .times
                .array_windows()
                .all(|[a, b]| (3e4..6e4).contains(a) && (b - a).abs() < 0.05)
    }

    /// Sorts the rows by time, and computes the deviations.
    fn finish(mut self, columns: Vec<String>) -> Self {
        if !self.times.is_sorted() {
            let mut rows = Vec::from_iter(
                self.times
                    .iter()
                    .copied()
                    .zip(self.values.chunks_exact(columns.len())),
            );
            rows.sort_by(|a, b| a.0.total_cmp(&b.0));
            self.times = rows.iter().map(|row| row.0).collect();
            self.values = rows.iter().flat_map(|row| row.1).copied().collect();
        }
        let compute_deviation = |column: usize| {
            let values = self
                .values
                .iter()
                .skip(column)
                .step_by(columns.len())
                .filter(|value| value.is_finite());
            statrs::statistics::Statistics::population_std_dev(
                values.map(|value| f64::from(*value)),
            ) as f32
        };
        Self {
            deviations: (0..columns.len()).map(compute_deviation).collect(),
            columns,
            ..self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spreadsheet_variants_equal_clean_file() {
        let clean = Recording::parse("timestamp,temperature,label\n60,21.5,0\n120,22,1\n").unwrap();
        assert_eq!(
            (clean[0].row(1), &clean[0].times[..]),
            (Some(&[22.0][..]), &[60.0, 120.0][..])
        );
        for text in [
            "\u{feff}Timestamp;Temperature (°C);Label\r\n60;21,5;0\r\n120;22;1\r\n;;\r\n",
            "\"date\",\"Temp\"\n\"1\",\"1970-01-01 00:01:00\",21.5\n\"2\",\"1970-01-01 00:02:00\",22",
            "temperature\ttime\n 22 \t'1970-01-01T00:02:00Z'\n\n21.5\t'1970-01-01T00:01:00Z'\n",
        ] {
            assert_eq!(Recording::parse(text).unwrap(), clean, "{text}");
        }
    }

    #[test]
    fn errors_name_line_and_value() {
        let error = |text| format!("{:#}", Recording::parse(text).unwrap_err());
        assert_eq!(
            error("co2\n400\nhigh\n"),
            "line 3, column co2: `high` is not a number"
        );
        assert_eq!(
            error("time,co2\n1,400\n2\n"),
            "line 3 has 1 fields, but the header has 2"
        );
        assert!(error("time,co2\n45658.4167,400\n45658.4174,401\n").contains("day numbers"));
        assert!(error("1,2\n3,4\n").contains("needs a header"));
    }

    #[test]
    fn sensor_ids_ignore_case_and_spacing() {
        let recordings =
            Recording::parse("room,temp\nkitchen 1,20\nKITCHEN  1,21\nhall,19\n").unwrap();
        assert_eq!(
            Vec::from_iter(recordings.iter().map(Recording::rows)),
            [1, 2]
        );
    }

    #[test]
    fn mistyped_id_is_not_a_sensor() {
        let text = format!("room,temp\nkitchn,20\n{}", "kitchen,21\n".repeat(30));
        let recordings = Recording::parse(&text).unwrap();
        assert_eq!(Vec::from_iter(recordings.iter().map(Recording::rows)), [30]);
    }

    #[test]
    fn digit_grouping_follows_other_cells_or_is_rejected() {
        let read_first = |text| Recording::parse(text).unwrap()[0].row(0).unwrap().to_vec();
        assert_eq!(
            read_first("co2;temp\n1.000;21,5\n980;21,25\n"),
            [1000.0, 21.5]
        );
        assert_eq!(read_first("co2;temp\n1.234,5;21\n"), [1234.5, 21.0]);
        assert_eq!(
            read_first("temp;co2\n21.125;400\n21.25;401\n"),
            [21.125, 400.0]
        );
        assert_eq!(
            read_first("temp;co2\n21,125;400\n21,25;401\n"),
            [21.125, 400.0]
        );
        assert_eq!(read_first("co2,temp\n\"1,000\",21.125\n"), [1000.0, 21.125]);
        let error = format!(
            "{:#}",
            Recording::parse("time;co2\n1;980\n2;1.000\n").unwrap_err()
        );
        assert!(
            error.starts_with("line 3, column co2: `1.000` is ambiguous"),
            "{error}"
        );
    }

    #[test]
    fn fahrenheit_column_is_converted() {
        let recordings = Recording::parse("Temperature (°F)\n212\n").unwrap();
        assert!((recordings[0].row(0).unwrap()[0] - 100.0).abs() < 1e-3);
    }
}
