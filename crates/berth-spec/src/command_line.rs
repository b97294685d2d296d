//! Whose argument is it? Without `--`, options after a script or a program are still Berth's.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use bstr::ByteSlice;
use clap::{Arg, Command};

use crate::error::{Result, refuse};
use crate::submitter::Submitter;
use crate::{habits, script};

/// Goes before the parser, which would act on a `-h`. `commands` are those of `root` that take a job,
/// and `words` come after the program's name.
pub fn review(
    root: Command,
    commands: &[&str],
    words: &[OsString],
    submitter: impl FnOnce() -> Submitter,
) -> Result<()> {
    let (mut command, mut first, mut own, mut late) = (None::<Command>, None, Vec::new(), Vec::new());
    let (mut words, mut has_separator) = (words.iter(), false);
    while let Some(word) = words.next() {
        let known = || root.get_arguments().chain(command.iter().flat_map(Command::get_arguments));
        let is_followed =
            |option: Option<&Arg>| option.is_some_and(|option| option.get_action().takes_values());
        let (is_known, takes_next) = match word.as_bytes() {
            b"--" => {
                has_separator = true;
                break;
            }
            [b'-', b'-', text @ ..] => {
                let name = text.split_str("=").next().unwrap_or(text).to_str_lossy();
                let option = known().find(|option| {
                    option.get_long() == Some(&name)
                        || option.get_all_aliases().is_some_and(|all| all.contains(&&*name))
                });
                (option.is_some(), is_followed(option) && !text.contains(&b'='))
            }
            [b'-', .., last] => {
                let option = known().find(|option| option.get_short() == Some(char::from(*last)));
                (true, is_followed(option))
            }
            _ if command.is_some() => {
                first.get_or_insert(word);
                continue;
            }
            _ => {
                let named = root.find_subcommand(word).filter(|named| commands.contains(&named.get_name()));
                let Some(named) = named.filter(|_| words.as_slice().first().is_some_and(|next| next != "--"))
                else {
                    return Ok(());
                };
                // Only that gives it its options.
                command.insert(named.clone()).build();
                continue;
            }
        };
        own.push(word);
        late.extend(first.filter(|_| is_known).map(|_| word));
        takes_next.then(|| words.next());
    }
    if own.len() < 2 && first.is_none() {
        return Ok(());
    }
    let submitter = &submitter();
    habits::point_out_repeats(own, submitter);
    let Some((first, command)) = first.zip(command).filter(|_| has_separator || !late.is_empty()) else {
        return Ok(());
    };
    let letters: Vec<char> = command.get_arguments().filter_map(Arg::get_short).collect();
    let (command, name) = (command.get_name(), first.display());
    let short = late.iter().find(|word| !word.as_bytes().starts_with(b"--"));
    let advice = match script::is_program(first, submitter) {
        true if has_separator => {
            refuse!("`{name}` is no script, so it goes after the --: `berth {command} [OPTIONS] -- {name} …`")
        }
        true => format!("`berth {command} [OPTIONS] -- {name} …`"),
        false if has_separator => return Ok(()),
        false => format!("`berth {command} [OPTIONS] {name} -- …`"),
    };
    if let Some(short) = short.filter(|_| script::is_program(first, submitter)) {
        refuse!(
            "`{}` after `{name}` would be taken as Berth's option; to pass it on, write {advice}",
            short.display()
        );
    }
    // The parser refuses any other letter.
    if short.is_some_and(|short| !letters.contains(&char::from(short.as_bytes()[1]))) {
        return Ok(());
    }
    let late: Vec<_> = late
        .iter()
        .map(|word| word.as_bytes().split_str("=").next().unwrap_or_default().to_str_lossy())
        .collect();
    submitter.warn(format!(
        "Berth has taken {} for itself, so `{name}` does not get that; to pass it on, write {advice}",
        late.join(" and ")
    ));
    Ok(())
}
