//! What is known of a task before it runs, as numbers.

use bstr::ByteSlice;

use crate::job::{Piece, Program, Step, Template, Value};

/// Each further column is one more chance to see a pattern that is not there.
const MOST_COLUMNS: usize = 16;
/// Of a column that stands alone, and so may be a whole command.
const NUMBERS_OF_A_LINE: usize = 4;

/// One thing in which a step's tasks may differ.
#[derive(Clone, Debug, PartialEq)]
pub struct Aspect {
    /// As users are told of it: `{rate}`, "the size of its input". Several may have the same.
    pub name: String,
    pub kind: AspectKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AspectKind {
    /// A digest of text. It is only ever equal to another, or not.
    Label,
    Number,
    /// The task's id.
    Id,
}

/// A value for each of its step's aspects. NaN where the task has none.
pub type Traits = std::sync::Arc<[f32]>;

/// Where some of a task's traits come from.
#[derive(Clone, Copy)]
enum Source {
    /// Its label, and so many of its numbers.
    Column(usize, usize),
    /// How many entries it has, and the sum of their numbers.
    Batch,
    InputSize,
    Id,
    /// An `--array` that is swept over is the first column.
    IdColumn,
}

/// They depend on the command and the columns' names alone, so all parts of a step have the same.
fn sources(Step { plan, program, .. }: &Step) -> Vec<Source> {
    if plan.entry_bytes.is_none() {
        return vec![Source::InputSize, Source::Id];
    }
    let has_id_column = program
        .environment
        .iter()
        .any(|(name, value)| name[..] == *b"BERTH_TASK" && value.0[..] == [Piece::Value(Value::Column(0))]);
    let mut columns = Vec::from_iter(usize::from(has_id_column)..program.columns.len().max(1));
    if columns.len() > MOST_COLUMNS {
        let used = used_columns(program);
        columns.sort_by_key(|column| !used.contains(column));
        columns.truncate(MOST_COLUMNS);
        columns.sort_unstable();
    }
    let source = |column: &usize| match *column {
        0 if program.batch.is_some() => Source::Batch,
        column if columns.len() == 1 || is_line(program, column) => Source::Column(column, NUMBERS_OF_A_LINE),
        column => Source::Column(column, 1),
    };
    let last = [Source::InputSize].into_iter().chain(has_id_column.then_some(Source::IdColumn));
    columns.iter().map(source).chain(last).collect()
}

/// Every column has a `BERTH_PARAM_` variable, so those say nothing.
fn used_columns(program: &Program) -> Vec<usize> {
    let is_parameter = |template: &Template| {
        let mut variables = program.environment.iter();
        variables.any(|(name, value)| std::ptr::eq(value, template) && name.starts_with(b"BERTH_PARAM_"))
    };
    let column =
        |value: Value| if let Value::Column(column) = value.bare() { Some(column as usize) } else { None };
    let written = program.templates().filter(|template| !is_parameter(template));
    written.flat_map(Template::values).filter_map(column).collect()
}

fn is_line(program: &Program, column: usize) -> bool {
    column == 0
        && program.columns.len() <= program.swept as usize + 1
        && program.columns.first().is_none_or(|name| name.is_empty())
}

pub fn aspects_of(step: &Step) -> Vec<Aspect> {
    let (program, mut aspects) = (&step.program, Vec::new());
    let mut add = |name: &str, kind| aspects.push(Aspect { name: name.into(), kind });
    for source in sources(step) {
        match source {
            Source::Column(column, numbers) => {
                let name = match program.columns.get(column).filter(|name| !name.is_empty()) {
                    Some(name) => format!("{{{}}}", name.to_str_lossy()),
                    None if !is_line(program, column) => format!("column {}", column + 1),
                    None if program.runs_its_entry() => "its command".into(),
                    None => "its entry".into(),
                };
                add(&name, AspectKind::Label);
                (0..numbers).for_each(|_| add(&name, AspectKind::Number));
            }
            Source::Batch => {
                add("the number of its entries", AspectKind::Number);
                add("its entries", AspectKind::Number);
            }
            Source::InputSize => add("the size of its input", AspectKind::Number),
            Source::Id | Source::IdColumn => add("{task}", AspectKind::Id),
        }
    }
    aspects
}

/// In the order of [`aspects_of`]. The task must be one of this part of its step.
pub fn traits_of(step: &Step, index: u64, entry: Option<&[u8]>, input_bytes: Option<u64>) -> Traits {
    let (fields, mut traits) =
        (entry.map(|entry| step.program.fields(entry)).unwrap_or_default(), Vec::new());
    for source in sources(step) {
        match source {
            Source::Column(column, numbers) => {
                let first = traits.len();
                traits.resize(first + 1 + numbers, f32::NAN);
                if let Some(field) = fields.get(column) {
                    traits[first] = read(field, &mut traits[first + 1..]);
                }
            }
            Source::Batch => {
                let items = entry.iter().flat_map(|entry| step.program.items(entry));
                let numbers = Vec::from_iter(items.map(first_number));
                traits.push(if numbers.is_empty() { f32::NAN } else { numbers.len() as f32 });
                let sum =
                    numbers.into_iter().filter(|number| !number.is_nan()).reduce(|sum, next| sum + next);
                traits.push(sum.filter(|sum| sum.is_finite()).unwrap_or(f32::NAN));
            }
            Source::InputSize => traits.push(input_bytes.map_or(f32::NAN, |bytes| bytes as f32)),
            Source::Id => traits.push(step.array_id(index) as f32),
            Source::IdColumn => traits.push(fields.first().map_or(f32::NAN, |field| first_number(field))),
        }
    }
    traits.into()
}

impl Program {
    /// Whether each entry is shell code, as with `--commands`.
    pub fn runs_its_entry(&self) -> bool {
        matches!(&self.argv[..], [_, flag, code]
            if flag.as_literal() == Some(b"-c") && code.0[..] == [Piece::Value(Value::Entry)])
    }
}

fn first_number(text: &[u8]) -> f32 {
    let mut number = [f32::NAN];
    read(text, &mut number);
    number[0]
}

/// Fills in the text's first numbers, and gives its label: a digest (FNV-1a) of what is around its numbers.
fn read(text: &[u8], numbers: &mut [f32]) -> f32 {
    let (text, mut places, mut position, mut digest) =
        (text.trim_ascii(), numbers.iter_mut(), 0, 0x811c_9dc5u32);
    while let Some(&byte) = text.get(position) {
        let end = number_end(text, position);
        if let Some(end) = end
            && let Some(place) = places.next()
        {
            let number = text[position..end].to_str().ok().and_then(|number| number.parse::<f32>().ok());
            *place = number.filter(|number| number.is_finite()).unwrap_or(f32::NAN);
        }
        digest = (digest ^ u32::from(end.map_or(byte, |_| b'0'))).wrapping_mul(0x0100_0193);
        position = end.unwrap_or(position + 1);
    }
    // So many bits an `f32` holds exactly.
    ((digest >> f32::MANTISSA_DIGITS ^ digest) & ((1 << f32::MANTISSA_DIGITS) - 1)) as f32
}

/// Of the number that starts here, if one does.
fn number_end(text: &[u8], start: usize) -> Option<usize> {
    let is = |position: usize, any: &[u8]| text.get(position).is_some_and(|byte| any.contains(byte));
    let digits_end = |from: usize| {
        let count = text.get(from..)?.iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then_some(from + count)
    };
    // In `run-3` and `part.5`, the dash and the dot only part words.
    let starts_a_word = start == 0 || is(start - 1, b" \t=,:(['\"");
    let unsigned = start + usize::from(starts_a_word && is(start, b"+-"));
    let fraction = |dot: usize| is(dot, b".").then(|| digits_end(dot + 1)).flatten();
    let end = match digits_end(unsigned) {
        Some(end) => fraction(end).unwrap_or(end),
        None => fraction(unsigned).filter(|_| starts_a_word)?,
    };
    let exponent = is(end, b"eE").then(|| digits_end(end + 1 + usize::from(is(end + 1, b"+-")))).flatten();
    Some(exponent.filter(|end| !text.get(*end).is_some_and(u8::is_ascii_alphabetic)).unwrap_or(end))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::{Array, Plan};

    fn step(columns: &[&str], command: Vec<Template>) -> Step {
        let columns = columns.iter().map(|name| name.as_bytes().to_vec().into()).collect();
        Step {
            name: None,
            array: Array::consecutive(5, 10),
            plan: Plan { entry_bytes: Some(99), ..Plan::new(0..10) },
            program: Program { columns, ..Program::new(command) },
            product: None,
        }
    }

    /// Without the labels, and without what the task lacks.
    fn numbers(step: &Step, entry: Option<&str>, input_bytes: Option<u64>) -> String {
        let traits = traits_of(step, 2, entry.map(str::as_bytes), input_bytes);
        let all = aspects_of(step).into_iter().zip(traits.iter());
        let known = all.filter(|(aspect, value)| aspect.kind != AspectKind::Label && !value.is_nan());
        Vec::from_iter(known.map(|(aspect, value)| format!("{}={value}", aspect.name))).join(" ")
    }

    #[test]
    fn each_kind_of_step_has_its_traits() {
        let table = step(&["rate", "file", "mode"], vec![Template::literal("sim")]);
        assert_eq!(
            numbers(&table, Some(" -1e-3\0run-7.2.dat\0inf"), Some(40)),
            "{rate}=-0.001 {file}=7.2 the size of its input=40"
        );
        let commands =
            step(&[], vec![Template::literal("sh"), Template::literal("-c"), Template::value(Value::Entry)]);
        assert_eq!(
            numbers(&commands, Some("sim .5 x=-2 a3e4f 9"), None).replace("its command=", ""),
            "0.5 -2 3 4"
        );
        let mut batch = step(&["", "n"], vec![Template::literal("sim")]);
        (batch.program.batch, batch.program.swept) = (Some(4), 1);
        assert_eq!(
            numbers(&batch, Some("a1\0b\0c5\x008"), None),
            "the number of its entries=3 its entries=6 {n}=8"
        );
        let mut swept = step(&["task", "n"], vec![Template::literal("sim")]);
        swept.program.environment.push((b"BERTH_TASK".to_vec().into(), Template::value(Value::Column(0))));
        assert_eq!(numbers(&swept, Some("31\x008"), None), "{n}=8 {task}=31");
        let array = Step { plan: Plan::new(0..10), ..step(&[], vec![Template::literal("sim")]) };
        assert_eq!(numbers(&array, None, None), "{task}=7");
    }

    #[test]
    fn a_wide_table_keeps_the_columns_that_its_command_uses() {
        let names = Vec::from_iter((0..40).map(|column| format!("c{column}")));
        let mut wide =
            step(&Vec::from_iter(names.iter().map(String::as_str)), vec![Template::value(Value::Column(33))]);
        for column in 0..40 {
            let name = format!("BERTH_PARAM_C{column}").into_bytes();
            wide.program.environment.push((name.into(), Template::value(Value::Column(column))));
        }
        let shown = numbers(&wide, Some(&names.join("\0")), None);
        assert!(shown.ends_with("{c14}=14 {c33}=33"), "{shown}");
    }

    #[test]
    fn a_label_follows_the_words_and_not_the_numbers() {
        let (mut random, line) = (fastrand::Rng::with_seed(1), step(&[], vec![Template::literal("sim")]));
        for _ in 0..1000 {
            let word = String::from_iter((0..8).map(|_| random.lowercase()));
            let number = (random.f32() - 0.5) * 10f32.powi(random.i32(-20..20));
            let of = |text: String| traits_of(&line, 0, Some(text.as_bytes()), None);
            let (plain, scientific) = (of(format!("{word} {number}")), of(format!("{word} {number:e}")));
            assert_eq!((plain[1], scientific[1]), (number, number));
            assert_eq!([scientific[0], of(format!("{word} 7"))[0]], [plain[0]; 2]);
            assert_ne!(of(format!("{word}s {number}"))[0], plain[0]);
        }
    }

    #[test]
    fn any_entry_has_a_value_for_each_aspect_and_the_same_in_every_part() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let names = Vec::from_iter((0..random.usize(0..24)).map(|_| ["", "a", "b"][random.usize(0..3)]));
            let mut whole = step(&names, vec![Template::value(Value::Column(random.u32(0..30)))]);
            whole.program.swept = random.u32(0..names.len().max(1) as u32);
            whole.program.batch = random.bool().then_some(3);
            whole.plan.entry_bytes = random.bool().then_some(60);
            let alphabet = b"0199eE.+- a\0\xff";
            let entry =
                Vec::from_iter((0..random.usize(0..60)).map(|_| alphabet[random.usize(0..alphabet.len())]));
            let (entry, index) = (Some(&entry[..]).filter(|_| random.u8(0..9) > 0), random.u64(0..10));
            let (part, aspects) = (whole.part(index..index + 1), aspects_of(&whole));
            let bits = |step| {
                Vec::from_iter(traits_of(step, index, entry, Some(1)).iter().map(|value| value.to_bits()))
            };
            assert_eq!((aspects_of(&part), bits(&part)), (aspects.clone(), bits(&whole)));
            assert_eq!(bits(&whole).len(), aspects.len());
            assert!(!bits(&whole).into_iter().any(|bits| f32::from_bits(bits).is_infinite()));
        }
    }
}
