//! CSV and TSV files, as spreadsheets and people save them.

use std::collections::HashSet;

use berth_core::job::FIELD_SEPARATOR;
use bstr::ByteSlice;

use crate::error::{Result, refuse};
use crate::input::{Input, has_outer_space};
use crate::records::{self, Field, Quoting, Record};
use crate::submitter::Submitter;

/// The delimiter and the header are worked out from so many rows, among so many lines.
const SAMPLE_ROWS: usize = 50;
const SAMPLE_LINES: usize = 2_000;
/// Among equally good ones, the first wins.
const DELIMITERS: [u8; 4] = *b"\t;,|";

/// What spreadsheets write in the first cell of a row that they add.
const SUMS: [&str; 5] = ["total", "totals", "grand total", "sum", "average"];
const MAKES_A_TASK: &str = "but makes a task; if it should not, start it with `# `";

pub struct Table<'a> {
    pub columns: Vec<Vec<u8>>,
    pub delimiter: u8,
    /// As it is written, unless there is none.
    pub header: Option<Record>,
    input: Input,
    /// Whether the file has spaces around its delimiters, as its header shows.
    is_padded: bool,
    /// Whether every row starts with a `#`, as colours do.
    has_hash_values: bool,
    submitter: &'a Submitter,
    /// Each kind of thing is said once, at its first line.
    said: HashSet<&'static str>,
}

/// The first rows that are not blank.
fn sample(input: &mut Input, delimiter: u8) -> Result<Vec<Record>> {
    let (mut rows, mut offset) = (Vec::new(), 0);
    while rows.len() < SAMPLE_ROWS
        && offset < SAMPLE_LINES
        && let Some(row) = records::peek(input, offset, delimiter, None)?
    {
        offset += row.lines;
        rows.extend(Some(row).filter(|row| row.filled() > 0));
    }
    Ok(rows)
}

/// The names in a row, if it is the header. NumPy and gnuplot write a `#` before the first.
fn names<'a>(row: &'a Record, wanted: &[Vec<u8>]) -> Vec<&'a [u8]> {
    let mut names: Vec<&[u8]> = row.fields.iter().map(|field| field.text.trim_ascii()).collect();
    if let Some(first) =
        row.after_hash().map(<[u8]>::trim_ascii).filter(|first| wanted.iter().any(|name| name == first))
    {
        names[0] = first;
    }
    while names.pop_if(|name| name.is_empty()).is_some() {}
    names
}

/// How well these rows were split, and which is the header.
fn rate(rows: &[Record], wanted: &[Vec<u8>]) -> ((usize, bool, usize, usize), usize) {
    let named = |row: &Record| {
        names(row, wanted).iter().filter(|field| wanted.iter().any(|name| name == *field)).count()
    };
    let most_named = rows.iter().map(named).max().unwrap_or(0);
    // The header is the row that has the command's placeholders. Failing that, only what plainly
    // is no header is passed over: comments, and lone cells above wider rows.
    let is_wide = rows.iter().filter(|row| row.fields.len() > 1).count() * 2 > rows.len();
    let is_header = |row: &Record| match most_named {
        0 => !row.after_hash().is_some_and(|rest| rest.starts_with(b" ")) && (row.filled() > 1 || !is_wide),
        _ => named(row) == most_named,
    };
    let position = rows.iter().position(is_header).unwrap_or(0);
    let width = rows.get(position).map_or(0, |header| header.fields.len());
    let is_misfit = |row: &&Record| row.fields.len() != width && row.after_hash().is_none();
    (
        (most_named, width > 1, SAMPLE_ROWS - rows.iter().skip(position).filter(is_misfit).count(), width),
        position,
    )
}

impl<'a> Table<'a> {
    /// `wanted` are the names that the command has in braces.
    pub fn open(
        mut input: Input,
        wanted: &[Vec<u8>],
        has_header: bool,
        submitter: &'a Submitter,
    ) -> Result<Self> {
        let (wanted, mut samples) = (if has_header { wanted } else { &[] }, Vec::new());
        for delimiter in DELIMITERS.into_iter().rev() {
            let rows = sample(&mut input, delimiter)?;
            samples.push((rate(&rows, wanted), delimiter, rows));
        }
        let ((_, titles), delimiter, mut rows) =
            samples.into_iter().max_by_key(|((rating, _), ..)| *rating).unwrap_or_default();
        let name = input.name.clone();
        let Some(first) = rows.get(titles) else { refuse!("{name} is empty") };
        if titles > 0 {
            let what = if has_header { "header" } else { "first row" };
            submitter.note(format!(
                "the {what} of {name} is on line {}; what stands above it is not used",
                first.line
            ));
        }
        let columns: Vec<Vec<u8>> = match has_header {
            true => names(first, wanted).into_iter().map(<[u8]>::to_vec).collect(),
            false => (1..=first.fields.len()).map(|number| number.to_string().into()).collect(),
        };
        let repeated = wanted.iter().find(|name| columns.iter().filter(|column| column == name).count() > 1);
        if let Some(column) = repeated {
            refuse!("{name} line {} names the column `{}` twice", first.line, column.as_bstr());
        }
        let is_padded = has_header && first.fields.iter().any(|field| field.text.trim_ascii() != field.text);
        input.skip((first.line - input.line_number()) as usize + if has_header { first.lines } else { 0 });
        let header = has_header.then(|| rows.remove(titles));
        let has_hash_values = rows.iter().skip(titles).all(|row| row.after_hash().is_some());
        let mut table = Self {
            columns,
            delimiter,
            header: None,
            input,
            is_padded,
            has_hash_values,
            submitter,
            said: HashSet::new(),
        };
        header.iter().try_for_each(|header| table.check_quoting(header))?;
        if let [first, others @ ..] = &rows[titles..]
            && has_header
            && looks_like_units(first, others)
        {
            table.warn_once("units", first, || {
                format!("has no numbers, unlike the rows below, {MAKES_A_TASK}")
            });
        }
        Ok(Self { header, ..table })
    }

    fn warn_once(&mut self, kind: &'static str, row: &Record, words: impl FnOnce() -> String) {
        if self.said.insert(kind) {
            self.submitter.warn(format!("{} line {} {}", self.input.name, row.line, words()));
        }
    }

    fn check_quoting(&mut self, row: &Record) -> Result<()> {
        match row.quoting {
            Quoting::Sound => {}
            Quoting::Literal => self.warn_once("literal", row, || "has a field that starts with a stray \", which tasks get as it is".into()),
            Quoting::Doubtful => self.warn_once("joined", row, || {
                format!("opens a quote that makes one row of {} lines; if the \" is text, write \"\"\"5 inch\" for \"5 inch", row.lines)
            }),
            Quoting::Unclosed => refuse!("{} line {} opens a quote that is never closed", self.input.name, row.line),
        }
        Ok(())
    }

    /// Comments, and the headers of further files that were joined to the first.
    fn is_no_task(&mut self, row: &Record) -> Result<bool> {
        if let Some(header) = &self.header {
            let (mut theirs, mut ours) = (names(row, &self.columns), names(header, &self.columns));
            // In a single column, quotes are the way to mean the header's word as a value.
            if theirs == ours && (ours.len() > 1 || row.fields[0].is_quoted == header.fields[0].is_quoted) {
                self.warn_once("header", row, || "repeats the header, and makes no task".into());
                return Ok(true);
            }
            theirs.sort_unstable();
            ours.sort_unstable();
            if theirs == ours && ours.len() > 1 {
                refuse!(
                    "{} line {} repeats the header in another order; put the columns of all parts in one order",
                    self.input.name,
                    row.line
                );
            }
        }
        let is_comment = row.after_hash().is_some_and(|rest| rest.starts_with(b" ") || !self.has_hash_values);
        if is_comment {
            self.warn_once("comment", row, || {
                "starts with #, so it and its like make no task; to keep one, put its first field in quotes"
                    .into()
            });
        }
        Ok(is_comment)
    }

    /// Calls `take` with each row's fields, joined by [`FIELD_SEPARATOR`].
    pub fn each_row(mut self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let width = self.columns.len();
        let written_width = self.header.as_ref().map_or(width, |header| header.fields.len());
        while let Some(mut row) = records::peek(&mut self.input, 0, self.delimiter, Some(written_width))? {
            self.input.skip(row.lines);
            if row.quoting != Quoting::Unclosed && (row.filled() == 0 || self.is_no_task(&row)?) {
                continue;
            }
            self.check_quoting(&row)?;
            while row.fields.len() > width
                && row.fields.pop_if(|field| field.text.trim_ascii().is_empty()).is_some()
            {}
            if let count = row.fields.len()
                && count != width
            {
                let (plural, first) = (
                    if count == 1 { "" } else { "s" },
                    if self.header.is_some() { "header" } else { "first row" },
                );
                refuse!(
                    "{} line {} has {count} field{plural} but the {first} has {width}",
                    self.input.name,
                    row.line
                );
            }
            if width > 1
                && SUMS.iter().any(|sum| row.fields[0].text.trim_ascii().eq_ignore_ascii_case(sum.as_bytes()))
            {
                self.warn_once("sum", &row, || format!("looks like a sum of the other rows, {MAKES_A_TASK}"));
            }
            if self.is_padded {
                row.fields.iter_mut().for_each(|field| field.text = field.text.trim_ascii().to_vec());
            }
            if let Some(Field { text, .. }) =
                row.fields.iter().find(|field| !field.is_quoted && has_outer_space(&field.text))
            {
                self.warn_once("space", &row, || {
                    format!("has {:?}, which tasks get as it is, with its space", text.as_bstr())
                });
            }
            if self.delimiter != b','
                && let Some(Field { text, .. }) =
                    row.fields.iter().find(|field| has_decimal_comma(&field.text))
            {
                self.warn_once("comma", &row, || {
                    format!("has `{}`, which tasks get as it is, with its comma", text.as_bstr())
                });
            }
            take(&row.joined(FIELD_SEPARATOR))?;
        }
        Ok(())
    }
}

pub fn is_number(text: &[u8]) -> bool {
    text.trim_ascii().to_str().is_ok_and(|text| text.parse::<f64>().is_ok_and(f64::is_finite))
}

/// Whether a row has no number, and has text above a column of them.
fn looks_like_units(row: &Record, below: &[Record]) -> bool {
    let has_numbers = |column: usize| {
        below.iter().all(|other| other.fields.get(column).is_some_and(|field| is_number(&field.text)))
    };
    below.len() > 1
        && row.after_hash().is_none()
        && !row.fields.iter().any(|field| is_number(&field.text))
        && row.fields.iter().enumerate().any(|(column, field)| !field.text.is_empty() && has_numbers(column))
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
    use csv::Terminator;

    use super::*;

    /// The header and the rows, with `|` between fields.
    fn read(text: &str, wanted: &[&str]) -> Result<Vec<String>> {
        read_for(&Submitter::silent(), text, wanted)
    }

    fn read_for(submitter: &Submitter, text: &str, wanted: &[&str]) -> Result<Vec<String>> {
        let wanted: Vec<Vec<u8>> = wanted.iter().map(|name| name.as_bytes().to_vec()).collect();
        let table = Table::open(Input::of(text.as_bytes()), &wanted, true, submitter)?;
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
    fn what_is_no_row_or_no_quoting_is_read_as_meant_and_named() {
        let cases: [(&str, &[&str], &str); 11] = [
            (
                "a\tb\n\"5 inch\t1\n7\"\t2\n",
                &["\"5 inch|1", "7\"|2"],
                "line 2 has a field that starts with a stray",
            ),
            ("a\tb\n1\t\"x\n2\ty\n", &["1|\"x", "2|y"], "line 2 has a field"),
            ("a,b\n\"hi\" there,1\n", &["\"hi\" there|1"], "line 2 has a field"),
            ("a,b\n\"5 inch,1\n7\",2\n", &["5 inch,1\n7|2"], "one row of 2 lines"),
            ("a,b\n1,2\n# it's \"old\n#3,4\n\"#5\",6\n", &["1|2", "#5|6"], "line 3 starts with #"),
            ("a,b\n1,2\n\u{feff}a,b\r\n3,4\n", &["1|2", "3|4"], "line 3 repeats the header"),
            ("a,b\n1 ,2\n", &["1 |2"], "with its space"),
            ("a,b\n1,2\u{a0}\n", &["1|2\u{a0}"], "with its space"),
            ("a,b\n#f00,red\n#0f0,green\n", &["#f00|red", "#0f0|green"], "{}"),
            ("# a,b\n1,2\n", &["1|2"], "{}"),
            ("a, b\n1, \"x, y\"\n", &["1|x, y"], "{}"),
        ];
        for (text, rows, remark) in cases {
            let submitter = Submitter::silent();
            assert_eq!(read_for(&submitter, text, &["a"]).unwrap(), [&["a|b"], rows].concat(), "{text:?}");
            assert!(submitter.remarks().contains(remark), "{text:?}: {}", submitter.remarks());
        }
    }

    #[test]
    fn tab_separated_values_without_quoting_come_through_unchanged() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut cell =
                || random.choice(["1", "\"5 inch", "7\"", "say \"hi\" now", "\"hi\" there", "a,b"]).unwrap();
            let rows = [["a", "b"], [cell(), "x"], [cell(), "y"], [cell(), "z"]];
            let text = rows.map(|row| row.join("\t")).join("\n");
            assert_eq!(read(&text, &["a", "b"]).unwrap(), rows.map(|row| row.join("|")), "{text:?}");
        }
    }

    #[test]
    fn no_text_makes_it_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5_000 {
            let text: String = (0..random.usize(0..16))
                .map(|_| random.choice("a\"\",\t\n\r #é".chars().collect::<Vec<_>>()).unwrap())
                .collect();
            if let Ok(rows) = read(&text, &["a"]) {
                assert!(
                    rows.iter().all(|row| row.matches('|').count() == rows[0].matches('|').count()),
                    "{text:?}"
                );
            }
        }
    }

    #[test]
    fn errors_name_the_line_and_the_cause() {
        let error = |text| format!("{:?}", read(text, &["a"]));
        assert!(
            error("a,b\r\n\r\n1,\"x\r\ny\"\r\n3\r\n").contains("in line 5 has 1 field but the header has 2")
        );
        assert!(error("a,b\n1,2\n3,4,5").contains("in line 3 has 3 fields"));
        assert!(error("a,b\n1,2\n3,\"4\n5,6\n").contains("in line 3 opens a quote"));
        assert!(error("a,b\n1,2\nb,a\n3,4\n").contains("in line 3 repeats the header in another order"));
        assert!(error("a,a\n1,2\n").contains("names the column `a` twice"));
        assert!(error("\n").contains("in is empty"));
        assert!(error("PK\x03\x04").contains("save it as CSV"));
    }
}
