//! CSV and TSV files, as spreadsheets and people save them.

use std::io::{Cursor, Read};

use berth_core::job::FIELD_SEPARATOR;
use bstr::ByteSlice;
use csv::{ByteRecord, ReaderBuilder, Terminator};

use super::input::{Input, unreadable};
use crate::error::{Result, refuse};
use crate::show;

/// The delimiter and the header are worked out from this much of the file.
const SAMPLE_BYTES: u64 = 256 << 10;
const SAMPLE_ROWS: usize = 50;
/// Among equally good ones, the first wins.
const DELIMITERS: [u8; 4] = *b"\t;,|";
/// Read after the file. A quote that is never closed swallows it, and so gives itself away.
const END_MARK: &[u8] = b"\0end";

pub struct Table {
    pub columns: Vec<Vec<u8>>,
    pub delimiter: u8,
    rows: Rows<Box<dyn Read>>,
    name: String,
    /// Whether the file has spaces around its delimiters, as its header shows.
    padded: bool,
}

/// The rows that are not blank, each with the line on which it starts.
struct Rows<R> {
    reader: csv::Reader<R>,
    line_end: u8,
}

struct Row {
    line: u64,
    fields: Vec<Vec<u8>>,
}

impl Row {
    fn filled(&self) -> usize {
        self.fields.iter().filter(|field| !field.trim_ascii().is_empty()).count()
    }
}

impl<R: Read> Rows<R> {
    fn new(bytes: R, delimiter: u8, line_end: u8) -> Self {
        let reader = ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(delimiter)
            .terminator(Terminator::Any(line_end))
            .from_reader(bytes);
        Self { reader, line_end }
    }

    fn next(&mut self) -> csv::Result<Option<Row>> {
        let mut record = ByteRecord::new();
        while self.reader.read_byte_record(&mut record)? {
            let position = self.reader.position();
            let inner_lines = record.as_slice().iter().filter(|byte| **byte == b'\n').count() as u64;
            let line = if self.line_end == b'\n' {
                position.line().saturating_sub(1 + inner_lines).max(1)
            } else {
                position.record()
            };
            let mut row =
                Row { line, fields: record.iter().map(|field| field.replace("\r\n", "\n")).collect() };
            row.fields
                .last_mut()
                .into_iter()
                .for_each(|last| last.truncate(last.trim_end_with(|c| c == '\r').len()));
            if row.filled() > 0 {
                return Ok(Some(row));
            }
        }
        Ok(None)
    }
}

/// How well a delimiter reads the sample, and how many rows then come before the header.
fn rate(
    sample: &[u8],
    delimiter: u8,
    line_end: u8,
    wanted: &[Vec<u8>],
) -> ((usize, bool, usize, usize), usize) {
    let mut reader = Rows::new(sample, delimiter, line_end);
    let rows: Vec<Row> = std::iter::from_fn(|| reader.next().ok()?).take(SAMPLE_ROWS).collect();
    let named = |row: &Row| {
        row.fields.iter().filter(|field| wanted.iter().any(|name| name == field.trim_ascii())).count()
    };
    let most_named = rows.iter().map(named).max().unwrap_or(0);
    // The header is the row that has the command's placeholders. Failing that, only what plainly
    // is no header is passed over: comments, and lone cells above wider rows.
    let is_wide = rows.iter().filter(|row| row.fields.len() > 1).count() * 2 > rows.len();
    let is_header = |row: &Row| match most_named {
        0 => !row.fields[0].starts_with(b"# ") && (row.filled() > 1 || !is_wide),
        _ => named(row) == most_named,
    };
    let position = rows.iter().position(is_header).unwrap_or(0);
    let width = rows.get(position).map_or(0, |header| header.fields.len());
    let misfits = rows.iter().skip(position).filter(|row| row.fields.len() != width).count();
    ((most_named, width > 1, SAMPLE_ROWS - misfits, width), position)
}

impl Table {
    /// `wanted` are the names that the command has in braces.
    pub fn open(mut input: Input, wanted: &[Vec<u8>]) -> Result<Self> {
        let (sample, name) = (input.head(SAMPLE_BYTES)?, input.name);
        if sample.starts_with(b"PK\x03\x04") || sample.starts_with(b"\xd0\xcf\x11\xe0") {
            refuse!("{name} is a spreadsheet's own file; save it as CSV");
        }
        let line_end = if sample.contains(&b'\r') && !sample.contains(&b'\n') { b'\r' } else { b'\n' };
        let rated = DELIMITERS
            .into_iter()
            .rev()
            .map(|delimiter| (rate(&sample, delimiter, line_end, wanted), delimiter));
        let ((_, titles), delimiter) = rated.max_by_key(|((rating, _), _)| *rating).unwrap_or_default();

        let end = [&[line_end], END_MARK, &[line_end]].concat();
        let rows = Rows::new(
            Box::new(Cursor::new(sample).chain(input.reader).chain(Cursor::new(end))) as Box<dyn Read>,
            delimiter,
            line_end,
        );
        let mut table = Self { columns: Vec::new(), delimiter, rows, name, padded: false };
        (0..titles).try_for_each(|_| table.next_row().map(drop))?;
        let Some(header) = table.next_row()? else { refuse!("{} is empty", table.name) };
        table.padded = header.fields.iter().any(|field| field.trim_ascii() != field);
        table.columns = header.fields.iter().map(|field| field.trim_ascii().to_vec()).collect();
        while table.columns.pop_if(|column| column.is_empty()).is_some() {}
        if titles > 0 {
            show::note(&format!(
                "the header of {} is on line {}; what stands above it is not used",
                table.name, header.line
            ));
        }
        let repeated =
            wanted.iter().find(|name| table.columns.iter().filter(|column| column == name).count() > 1);
        if let Some(column) = repeated {
            refuse!("{} line {} names the column `{}` twice", table.name, header.line, column.as_bstr());
        }
        Ok(table)
    }

    fn next_row(&mut self) -> Result<Option<Row>> {
        let row = self.rows.next().map_err(|error| unreadable(&self.name, error))?;
        let Some(row) = row.filter(|row| row.fields != [END_MARK]) else { return Ok(None) };
        if row.fields.last().is_some_and(|field| field.trim_ascii_end().ends_with(END_MARK)) {
            refuse!(
                "{} line {} opens a quote that is never closed",
                self.name,
                row.line + u64::from(self.rows.line_end == b'\n')
            );
        }
        Input::check_entry(&self.name, row.line, &row.fields.join(&self.delimiter))?;
        Ok(Some(row))
    }

    /// Calls `take` with each row's fields, joined by [`FIELD_SEPARATOR`].
    pub fn each_row(mut self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let (width, mut may_have_decimal_commas) = (self.columns.len(), self.delimiter == b';');
        while let Some(Row { line, mut fields }) = self.next_row()? {
            while fields.len() > width && fields.pop_if(|field| field.trim_ascii().is_empty()).is_some() {}
            if fields.len() != width {
                refuse!(
                    "{} line {line} has {} but the header has {width}",
                    self.name,
                    show::count(fields.len() as u64, "field")
                );
            }
            if self.padded {
                fields = fields.iter().map(|field| field.trim_ascii().to_vec()).collect();
            }
            if may_have_decimal_commas
                && let Some(number) = fields.iter().find(|field| has_decimal_comma(field))
            {
                show::warning(&format!(
                    "{} line {line} has `{}`, which tasks get as it is, with its comma",
                    self.name,
                    number.as_bstr()
                ));
                may_have_decimal_commas = false;
            }
            take(&fields.join(&FIELD_SEPARATOR))?;
        }
        Ok(())
    }
}

fn has_decimal_comma(field: &[u8]) -> bool {
    let digits = |part: &[u8]| !part.is_empty() && part.iter().all(u8::is_ascii_digit);
    field
        .strip_prefix(b"-")
        .unwrap_or(field)
        .split_once_str(",")
        .is_some_and(|(whole, decimals)| digits(whole) && digits(decimals))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The header and the rows, with `|` between fields.
    fn read(text: &str, wanted: &[&str]) -> Result<Vec<String>> {
        let wanted: Vec<Vec<u8>> = wanted.iter().map(|name| name.as_bytes().to_vec()).collect();
        let table = Table::open(Input::of(text.as_bytes()), &wanted)?;
        let mut rows = vec![table.columns.join(&b'|').to_str_lossy().into_owned()];
        table.each_row(|row| {
            rows.push(row.replace([FIELD_SEPARATOR], "|").to_str_lossy().into_owned());
            Ok(())
        })?;
        Ok(rows)
    }

    #[test]
    fn any_table_that_a_csv_writer_saves_is_read_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let cells =
                ["1", "0,5", "a b", " x", "say \"hi\"", "a;b;c", "tab\there", "two\nlines", "é", "$(x)", ""];
            let mut row = || vec!["r", random.choice(cells).unwrap(), random.choice(cells).unwrap()];
            let rows = [vec!["id", "rate", "note"], row(), row(), row()];
            let (delimiter, ending) = (
                random.choice(*b",;\t").unwrap(),
                random.choice([Terminator::CRLF, Terminator::Any(b'\n')]).unwrap(),
            );
            let mut writer = csv::WriterBuilder::new()
                .delimiter(delimiter)
                .terminator(ending)
                .flexible(true)
                .from_writer(Vec::new());
            let titles: [&[&str]; 3] = [&[""], &["Runs of March"], &["Runs", "", ""]];
            writer.write_record(random.choice(titles).unwrap()).unwrap();
            rows.iter().for_each(|row| writer.write_record(row).unwrap());
            let text = format!(
                "{}{}",
                random.choice(["", "\u{feff}"]).unwrap(),
                writer.into_inner().unwrap().as_bstr()
            );
            let wanted = random.choice([&[][..], &["rate"]]).unwrap();
            assert_eq!(read(&text, wanted).unwrap(), rows.map(|row| row.join("|")), "{text:?}");
        }
    }

    #[test]
    fn tables_typed_by_hand() {
        for text in [
            "a, b\n1, 2",
            "a,b,\n1,2,\n,,\n",
            "sep=;\na;b\n1;2\n",
            "Runs, March\n\na,b\n1,2\n",
            "a,b\r1,2\r",
            "# a comment\na|b\n1|2",
        ] {
            assert_eq!(read(text, &["a"]).unwrap(), ["a|b", "1|2"], "{text:?}");
        }
        assert_eq!(read("name\nSmith, Jo\nLee\n", &["name"]).unwrap(), ["name", "Smith, Jo", "Lee"]);
    }

    #[test]
    fn errors_name_the_line_and_the_cause() {
        let error = |text| format!("{:?}", read(text, &["a"]));
        assert!(
            error("a,b\r\n\r\n1,\"x\r\ny\"\r\n3\r\n").contains("in line 5 has 1 field but the header has 2")
        );
        assert!(error("a,b\n1,2\n3,4,5").contains("in line 3 has 3 fields"));
        assert!(error("a,b\n1,2\n3,\"4\n5,6\n").contains("in line 3 opens a quote"));
        assert!(error("a,a\n1,2\n").contains("names the column `a` twice"));
        assert!(error("\n").contains("in is empty"));
        assert!(error("PK\x03\x04").contains("save it as CSV"));
    }
}
