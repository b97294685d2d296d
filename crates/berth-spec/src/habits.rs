//! Habits from other tools that would otherwise run every task wrongly without a word.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use berth_core::job::{Piece, Program, Template, Value};
use berth_host::find_program;
use bstr::ByteSlice;

use crate::error::{Result, refuse};
use crate::options::TaskOptions;
use crate::placeholders::Written;
use crate::submitter::Submitter;
use crate::{directives, paths, shell};

/// Giving one of these twice reads as "both".
const ONLY_ONCE: [&str; 9] = [
    "--setup",
    "--before",
    "--then",
    "--array",
    "--each-line",
    "--commands",
    "--table",
    "--workflow",
    "--shell",
];
/// Starts of the names of programs whose next word is run.
const RUNNERS: [&str; 10] =
    ["python", "perl", "Rscript", "julia", "env", "time", "nice", "nohup", "exec", "source"];
/// In the names of `sbatch`'s output files.
const SLURM_PATTERNS: [&str; 5] = ["%j", "%J", "%A", "%a", "%x"];
/// Directives stand at the top.
const HEAD_BYTES: u64 = 16 << 10;

pub fn point_out_repeats<'a>(words: impl IntoIterator<Item = &'a OsString>, submitter: &Submitter) {
    let flags: Vec<&[u8]> =
        words.into_iter().filter_map(|word| word.as_bytes().split_str("=").next()).collect();
    for flag in
        ONLY_ONCE.into_iter().filter(|flag| flags.iter().filter(|word| **word == flag.as_bytes()).count() > 1)
    {
        let advice = match flag {
            "--array" => "list the ids with commas",
            "--setup" | "--shell" | "--before" | "--then" => "join the commands with &&",
            _ => "join the files, or give their combinations with --sweep NAME=@FILE",
        };
        submitter
            .warn(format!("{flag} is given more than once, and only the last counts; to use all, {advice}"));
    }
}

pub struct Command<'a> {
    pub options: &'a TaskOptions,
    pub words: &'a [&'a [u8]],
    pub written: &'a Written,
    pub program: &'a Program,
    pub has_entries: bool,
    pub has_columns: bool,
}

impl Command<'_> {
    pub fn point_out(&self, submitter: &Submitter) -> Result<()> {
        let Self { options, words, written, program, has_entries, has_columns } = *self;
        let is_placeholder_or_reads_it = |argument: &Template| {
            argument.values().any(|value| matches!(value.bare(), Value::Entry | Value::Column(_)))
                || argument
                    .0
                    .iter()
                    .any(|piece| matches!(piece, Piece::Text(text) if text.contains_str("BERTH_")))
        };
        let mut templates = program
            .argv
            .iter()
            .chain(program.environment.iter().map(|(_, value)| value))
            .chain(&program.cwd)
            .chain(&program.stdin)
            .chain(program.before.iter().chain(&program.then).map(|hook| &hook.code));
        let is_launcher =
            ["mpirun", "mpiexec", "srun"].iter().any(|name| file_name(words[0]).starts_with_str(name));
        let is_colons = |word: &[u8]| {
            matches!(word, b":::" | b"::::" | b":::+" | b"::::+")
                && !written.calls_parallel
                && !options.no_placeholders
        };
        const COLONS: &str = "`:::` means nothing to Berth; give the entries with --each-line, or combinations with --sweep NAME=a,b";
        if has_entries && words.iter().any(|word| is_colons(word)) {
            refuse!("{COLONS}. --no-placeholders keeps it as text");
        } else if is_launcher && !options.nest && options.terms.has_ranks() {
            submitter.warn("Berth starts the launcher itself, so every rank will run a launcher of its own; give only the program");
        } else if words.iter().any(|word| word.split(|byte| *byte == b' ').any(is_colons)) {
            submitter.warn(COLONS);
        } else if !has_entries && words.contains(&&b"{}"[..]) && !words.contains(&&b"-exec"[..]) {
            submitter.warn("{} stays as it is, since this job has no entries; use --each-line - to read them from stdin, or {task}");
        } else if has_entries
            && !options.no_placeholders
            && program.copies.is_empty()
            && !templates.any(is_placeholder_or_reads_it)
        {
            let fields = if has_columns { ", and each column in BERTH_PARAM_NAME" } else { "" };
            submitter.note(format!(
                "the command has no {{}} or {{COLUMN}}, so tasks get their entry only in BERTH_ENTRY{fields}"
            ));
        }
        for path in [&options.stdout, &options.stderr].into_iter().flatten().map(|path| path.as_bytes()) {
            if let Some(pattern) = SLURM_PATTERNS.into_iter().find(|pattern| path.contains_str(pattern)) {
                submitter.warn(format!(
                    "{pattern} stays in the file's name as it is; Berth has {{job}} and {{task}}"
                ));
            } else if path == b"-" {
                submitter
                    .warn("output goes to a file named `-`; without that option, Berth prints or keeps it");
            }
        }
        Ok(())
    }
}

fn file_name(word: &[u8]) -> &[u8] {
    word.rsplit_str("/").next().unwrap_or(word)
}

/// For a command that is no job script.
pub fn point_out_unread_input(words: &[&[u8]], submitter: &Submitter) {
    let is_bare_interpreter = matches!(words, [program] | [program, b"-" | b"-s", ..]
        if shell::is_shell(program) || file_name(program).starts_with(b"python"));
    if is_bare_interpreter || words.contains(&&b"/dev/stdin"[..]) {
        submitter.warn("tasks read from /dev/null, and not from your input; to run a script from there, write `berth run -`");
    }
}

/// For shell text whose placeholders have become references to variables.
pub fn point_out_foreign_shell(program: &[u8], submitter: &Submitter) {
    if !program.ends_with(b"sh") || program.ends_with(b"fish") {
        submitter.warn(format!(
            "placeholders reach {} as \"${{VARIABLE}}\", which only a POSIX shell fills in; for another program, write `-- PROGRAM -c TEXT {{}}` and read the argument",
            program.as_bstr()
        ));
    }
}

/// For words that stand in a file, where no shell has seen them.
pub fn point_out_unexpanded<'a>(
    words: impl IntoIterator<Item = &'a [u8]>,
    advice: &str,
    submitter: &Submitter,
) {
    if let Some(word) = words
        .into_iter()
        .find(|word| paths::needs_a_shell(word.split_once_str("=").map_or(word, |(_, value)| value)))
    {
        submitter.warn(format!(
            "tasks get `{}` as it is written, with no ~ or $ expanded; {advice}",
            word.as_bstr()
        ));
    }
}

/// Directives count only in the job's own script, and not in one that its command runs.
pub fn point_out_unread_directives(words: &[&[u8]], submitter: &Submitter) {
    let code = shell::code_position(words).and_then(|position| words.get(position));
    let words: Vec<&[u8]> =
        code.map_or(words.to_vec(), |code| code.split(|byte| b" \t\n".contains(byte)).take(32).collect());
    let mut is_run = true;
    for word in
        words.into_iter().filter(|word| !word.is_empty() && !word.starts_with(b"-") && !word.contains(&b'='))
    {
        let runs_next = shell::is_shell(word)
            || RUNNERS.iter().any(|runner| file_name(word).starts_with_str(runner))
            || word.ends_with(b";")
            || word == b"&&";
        if !std::mem::replace(&mut is_run, runs_next) || !submitter.is_new_file(word) {
            continue;
        }
        let here = word.to_path().ok().filter(|path| path.is_file()).map(Path::to_owned);
        let (mut head, name) = (Vec::new(), word.as_bstr());
        let path = here.or_else(|| find_program(word, submitter.variable(b"PATH"), b".").ok());
        let _ =
            path.map(|path| File::open(path).and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut head)));
        for (syntax, command) in
            [(directives::BERTH, "berth submit"), (directives::HQ, "hq submit --directives=file")]
        {
            if syntax.is_in(&head) {
                submitter.warn(format!(
                    "the {} lines of {name} are not read, since it is only a part of the command; to have them read, give its path first, as in `{command} {name} {}ARGS`",
                    syntax.mark,
                    if syntax.mark == directives::BERTH.mark { "-- " } else { "" }
                ));
            }
        }
    }
}
