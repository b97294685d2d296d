//! A step's container, set-up and scratch folder, from its options.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use berth_core::job::{Container, Piece, Product, Program, Scratch, Template, Value};
use bstr::ByteSlice;

use crate::error::{Result, refuse};
use crate::options::{TaskOptions, as_words};
use crate::placeholders::Placeholders;
use crate::submitter::Submitter;
use crate::{image, paths};

/// `columns` are the names of the entries' fields, and `product` is what they are made of.
pub fn add_to(
    program: &mut Program,
    options @ TaskOptions { site, .. }: &TaskOptions,
    placeholders: &Placeholders,
    (columns, product): (&[Vec<u8>], Option<&Product>),
    submitter: &Submitter,
) -> Result<()> {
    let template = |text: &OsString| placeholders.template(text.as_bytes());
    program.setup =
        site.setup.as_ref().filter(|text| !text.is_empty()).map(|text| text.as_bytes().to_vec().into());
    if let Some(list) = program.setup.as_ref().and_then(|text| unchecked_list(text)) {
        submitter.warn(format!(
            "--setup goes on even if the start of `{}` fails, as bash does after an &&; write ; in its place",
            list.as_bstr()
        ));
    }
    if let Some(written) = site.container.as_ref().filter(|image| *image != "none") {
        if written.is_empty() {
            refuse!("--container names no image; is a variable not set? `none` runs tasks without one");
        }
        let names = Vec::from_iter(columns.iter().map(|name| name.clone().into()));
        let image = image::of(template(written), &names, submitter)?;
        program.container = Some(Box::new(Container { image, arguments: as_words(&site.container_arg) }));
    }
    let input = |written| {
        let path = paths::of_template(template(written), submitter)?;
        let is_shared = is_shared(&path, columns.len(), product);
        Ok((path, is_shared))
    };
    let output = |written: &OsString| {
        let (pattern, folder) = split(template(written));
        if pattern.as_literal().is_some_and(<[u8]>::is_empty) || written.as_bytes().starts_with(b"/") {
            refuse!(
                "--stage-out {} must start with a pattern inside the scratch folder, as in '*.out:results'",
                written.display()
            );
        }
        Ok((pattern, paths::of_template(folder, submitter)?))
    };
    let scratch = Scratch {
        inputs: site.stage_in.iter().map(input).collect::<Result<_>>()?,
        outputs: site.stage_out.iter().map(output).collect::<Result<_>>()?,
    };
    program.scratch = (site.scratch || scratch != Scratch::default()).then(|| Box::new(scratch));
    if options.nest && (program.container.is_some() || program.staging().is_some()) {
        refuse!(
            "--nest takes neither --container nor staging; give those to the tasks of the child instance"
        );
    } else if program.staging().is_some() && (options.resumable || options.continue_code.is_some()) {
        submitter.warn(
            "each attempt starts in an empty scratch folder, so tasks must write their checkpoints elsewhere",
        );
    } else if program.staging().is_some_and(|scratch| scratch.outputs.is_empty()) {
        submitter.note("tasks run in their scratch folders, and without --stage-out the files that they write there are removed");
    }
    Ok(())
}

/// Commands that are joined by `&&` and followed by more, unless the first is only a test.
fn unchecked_list(text: &[u8]) -> Option<&[u8]> {
    let lists = text.split(|byte| b";\n".contains(byte)).map(<[u8]>::trim_ascii);
    let lists = Vec::from_iter(lists.filter(|list| !list.is_empty() && !list.starts_with(b"#")));
    let is_test = |list: &[u8]| {
        ["[", "((", "test ", "if ", "elif ", "while ", "command -v"]
            .iter()
            .any(|start| list.starts_with_str(start))
    };
    let is_unchecked = |list: &&[u8]| {
        list.contains_str("&&")
            && !list.ends_with(b"&&")
            && !list.ends_with(b"\\")
            && !list.contains_str("||")
            && !is_test(list)
    };
    lists.split_last()?.1.iter().copied().find(is_unchecked)
}

/// At the first colon outside a placeholder.
fn split(Template(mut pieces): Template) -> (Template, Template) {
    let halves = pieces.iter().enumerate().find_map(|(position, piece)| match piece {
        Piece::Text(text) => {
            text.split_once_str(":").map(|(before, after)| (position, before.to_vec(), after.to_vec()))
        }
        _ => None,
    });
    let Some((position, before, after)) = halves else { return (Template(pieces), Template::default()) };
    let (mut folder, rest) = (Template::literal(after), pieces.split_off(position));
    folder.extend(rest.into_iter().skip(1));
    let mut pattern = Template(pieces);
    pattern.push_text(&before);
    (pattern, folder)
}

/// Whether several tasks are sure to have the same: it has no placeholder, or only some of a sweep's.
fn is_shared(path: &Template, columns: usize, product: Option<&Product>) -> bool {
    let factors = product.map_or(0, |product| product.factors.len());
    let used = Vec::from_iter(path.values().map(Value::bare).filter(|value| *value != Value::Job));
    // All columns that are not swept belong to the first factor.
    let factor_of = |value: &Value| match value {
        Value::Column(column) => Some((*column as usize + factors).saturating_sub(columns)),
        _ => None,
    };
    let of_factors: Option<BTreeSet<usize>> = used.iter().map(factor_of).collect();
    used.is_empty() || of_factors.is_some_and(|used| used.len() < factors)
}
