//! Placeholders in shell code.
//!
//! A value is never pasted into the code. It travels in a variable, and the placeholder becomes a
//! reference to that variable, quoted to suit where it stands. So even where this scanner misreads
//! the quoting, the worst that can happen to a value is to be split into words.
//!
//! Behind a wrapper such as `env -i` or `docker run`, a shell may not inherit the variable. Its code
//! then starts by setting it, in a spelling that cannot become code either.

use std::collections::BTreeSet;

use berth_core::job::{Piece, Template, Value};
use bstr::ByteSlice;

use crate::error::{Result, refuse};
use crate::placeholders::{Placeholders, shell_variable};

const SHELLS: [&str; 6] = ["sh", "bash", "dash", "zsh", "ksh", "ash"];

pub fn is_shell(word: &[u8]) -> bool {
    SHELLS.iter().any(|shell| word.rsplit_str("/").next() == Some(shell.as_bytes()))
}

/// Which argument is the code of a `sh -c CODE`, also behind a wrapper such as `env` or `time`.
pub fn code_position(argv: &[&[u8]]) -> Option<usize> {
    let mut position = argv.iter().position(|word| is_shell(word))? + 1;
    let mut has_code = false;
    while let [b'-' | b'+', letters @ ..] = argv.get(position)? {
        let short = !letters.starts_with(b"-");
        has_code |= short && letters.contains(&b'c');
        // `-o pipefail` takes the next word.
        position +=
            1 + usize::from(short && letters.last().is_some_and(|letter| letter.eq_ignore_ascii_case(&b'o')));
    }
    has_code.then_some(position)
}

#[derive(Clone, Copy, PartialEq)]
enum Context<'a> {
    /// Up to this byte: inside `( )`, `$( )` or backquotes.
    Code(Option<u8>),
    Single,
    /// `$'…'`
    Ansi,
    Double,
    /// Double quotes around the code of a `sh -c`.
    InnerCode,
    /// With the number of open parentheses.
    Arithmetic(u32),
    Comment,
    /// Up to a line with this word; with whether variables are expanded in it.
    Here(&'a [u8], bool),
}

/// Gives the code, and the values that it expects in variables.
pub fn template(
    code: &[u8],
    placeholders: &Placeholders,
    is_wrapped: bool,
) -> Result<(Template, BTreeSet<Value>)> {
    let (mut template, mut passed) = (Template::default(), BTreeSet::new());
    let mut scanner = Scanner { code, open: Vec::new(), announced: Vec::new() };
    let mut position = 0;
    while position < code.len() {
        // The code of an inner shell is read twice, so its references must be for that shell.
        if let Some(inner) = scanner.inner_code(position) {
            let is_wrapped = !scanner.words_before(position).first().is_some_and(|first| is_shell(first));
            let (Template(pieces), also_passed) = self::template(inner, placeholders, is_wrapped)?;
            template.push_text(b"'");
            template.extend(pieces);
            template.push_text(b"'");
            passed.extend(also_passed);
            position += inner.len() + 2;
            continue;
        }
        let Some((value, length)) = placeholders.at_start(&code[position..]) else {
            let end = (position + scanner.advance(position)).min(code.len());
            template.push_text(&code[position..end]);
            position = end;
            continue;
        };
        let written = &code[position..position + length];
        position += length;
        // Our own numbers are harmless anywhere.
        let Some(name) = value.shell_variable() else {
            template.0.push(Piece::Value(value));
            continue;
        };
        let is_several = placeholders.is_batch && value.bare() == Value::Entry;
        let is_between_words = |byte: Option<&u8>| byte.is_none_or(|byte| b" \t\n;|&()`".contains(byte));
        let is_a_word =
            is_between_words(code[..position - length].last()) && is_between_words(code.get(position));
        let reference = match scanner.context() {
            Context::Code(_) if is_several && is_a_word => {
                template.0.push(Piece::Each(value));
                passed.insert(value);
                continue;
            }
            _ if is_several => refuse!(
                "with --batch, {0} stands for several words, so write it alone and without quotes, as in `for f in {0}; do …`",
                written.as_bstr()
            ),
            Context::InnerCode => refuse!(
                "{} in the double-quoted code of an inner shell would be run as code; put that code in single quotes",
                written.as_bstr()
            ),
            Context::Code(_) => format!("\"${{{name}}}\""),
            Context::Single => format!("'\"${{{name}}}\"'"),
            Context::Ansi => format!("'\"${{{name}}}\"$'"),
            Context::Double | Context::Here(_, true) | Context::Comment => format!("${{{name}}}"),
            Context::Here(_, false) => refuse!(
                "{} cannot stand in a here-document whose word is quoted; take the quotes off",
                written.as_bstr()
            ),
            Context::Arithmetic(_) => {
                template.0.push(Piece::Integer(value));
                continue;
            }
        };
        template.push_text(reference.as_bytes());
        passed.insert(value);
    }
    template.0.splice(..0, passed.iter().filter(|_| is_wrapped).map(|value| Piece::Export(*value)));
    Ok((template, passed))
}

struct Scanner<'a> {
    code: &'a [u8],
    open: Vec<Context<'a>>,
    /// Here-documents that begin on the next line.
    announced: Vec<Context<'a>>,
}

impl<'a> Scanner<'a> {
    fn context(&self) -> Context<'a> {
        self.open.last().copied().unwrap_or(Context::Code(None))
    }

    /// Of the simple command that goes on here.
    fn words_before(&self, position: usize) -> Vec<&'a [u8]> {
        // A line that ends in a backslash goes on.
        let starts =
            |end: &usize| b";|&(\n".contains(&self.code[*end]) && !self.code[..=*end].ends_with(b"\\\n");
        let start = (0..position).rfind(starts).map_or(0, |end| end + 1);
        self.code[start..position].fields_with(char::is_whitespace).filter(|word| *word != b"\\").collect()
    }

    /// Whether the word that starts here is the code of a `sh -c`.
    fn is_before_code(&self, position: usize) -> bool {
        let words = [self.words_before(position), vec![b"'"]].concat();
        self.code[..position].ends_with(b" ") && code_position(&words) == Some(words.len() - 1)
    }

    /// The code of a `sh -c '…'` whose quote opens here.
    fn inner_code(&self, position: usize) -> Option<&'a [u8]> {
        let rest = self.code[position..].strip_prefix(b"'")?;
        (matches!(self.context(), Context::Code(_)) && self.is_before_code(position))
            .then(|| Some(&rest[..rest.find_byte(b'\'')?]))?
    }

    fn enter(&mut self, context: Context<'a>, length: usize) -> usize {
        self.open.push(context);
        length
    }

    fn leave(&mut self, length: usize) -> usize {
        self.open.pop();
        length
    }

    /// Takes in the syntax at `position`, and tells how many bytes it has.
    fn advance(&mut self, position: usize) -> usize {
        use Context::*;
        let (before, rest) = self.code.split_at(position);
        if let Some(length) =
            shell_variable(rest).filter(|_| !matches!(self.context(), Single | Ansi | Comment))
        {
            return length;
        }
        match (self.context(), rest) {
            (Here(word, _), _)
                if before.ends_with(b"\n")
                    && rest.lines().next().is_some_and(|line| line.trim_ascii_start() == word) =>
            {
                self.leave(word.len())
            }
            (Single | Ansi, [b'\'', ..]) | (Double | InnerCode, [b'"', ..]) => self.leave(1),
            (Comment, [b'\n', ..]) => self.leave(0),
            (Single | Comment | Here(_, false), [b'$', b'{', ..])
            | (Ansi, [b'\\', ..] | [b'$', b'{', ..]) => 2,
            (Single | Ansi | Comment | Here(_, false), _) => 1,
            (_, [b'\\', ..]) => 2,
            (Code(Some(closer)), [byte, ..]) if *byte == closer => self.leave(1),
            (_, [b'$', b'(', b'(', ..]) => self.enter(Arithmetic(2), 3),
            (_, [b'$', b'(', ..]) => self.enter(Code(Some(b')')), 2),
            (_, [b'`', ..]) => self.enter(Code(Some(b'`')), 1),
            (Arithmetic(1), [b')', ..]) => self.leave(1),
            (Arithmetic(depth), [parenthesis @ (b'(' | b')'), ..]) => {
                self.leave(0);
                self.enter(Arithmetic(if *parenthesis == b'(' { depth + 1 } else { depth - 1 }), 1)
            }
            (Code(_), [b'(', b'(', ..]) => self.enter(Arithmetic(2), 2),
            (Code(_), [b'(', ..]) => self.enter(Code(Some(b')')), 1),
            (Code(_), [b'$', b'\'', ..]) => self.enter(Ansi, 2),
            (Code(_), [b'\'', ..]) => self.enter(Single, 1),
            (Code(_), [b'"', ..]) => {
                self.enter(if self.is_before_code(position) { InnerCode } else { Double }, 1)
            }
            (Code(_), [b'#', ..]) if before.last().is_none_or(|byte| b" \t\n;".contains(byte)) => {
                self.enter(Comment, 1)
            }
            (Code(_), [b'<', b'<', b'<', ..]) => 3,
            (Code(_), [b'<', b'<', tail @ ..]) => {
                let start = tail.strip_prefix(b"-").unwrap_or(tail).trim_ascii_start();
                let word = &start[..start.find_byteset(b" \t\n;|&<>)").unwrap_or(start.len())];
                let bare = word.trim_with(|c| "'\"\\".contains(c));
                self.announced.insert(0, Here(bare, bare == word));
                rest.len() - start.len() + word.len()
            }
            (Code(_), [b'\n', ..]) => {
                self.open.append(&mut self.announced);
                1
            }
            _ => 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    use berth_core::job::{Array, Invocation, Job, Plan, Program, Step};
    use berth_core::{AttemptId, JobId};

    use super::*;

    fn run(shell: &str, code: &str, entry: &[u8]) -> Vec<u8> {
        let (template, _) = template(code.as_bytes(), &Placeholders::new(true, &[]), false).unwrap();
        let step = Step {
            name: None,
            array: Array::consecutive(1, 1),
            plan: Plan::new(0..1),
            program: Program::new(vec![template]),
            product: None,
        };
        let (id, job) = (AttemptId { job: JobId(1), index: 0, attempt: 1 }, Job::new("", b"/"));
        let code = Invocation {
            id,
            job: &job,
            step: &step,
            entry: Some(entry),
            placement: &Default::default(),
            continues: 0,
        }
        .argv()
        .unwrap();
        let mut shell = std::process::Command::new(shell);
        shell.arg("-c").arg(OsStr::from_bytes(&code[0])).env("BERTH_ENTRY", OsStr::from_bytes(entry));
        shell.output().unwrap().stdout
    }

    #[test]
    fn any_value_comes_through_a_real_shell_unchanged() {
        let codes = [
            "printf %s {}",
            "printf %s \"{}\"",
            "printf %s '{}'",
            "true && bash -ec 'printf %s {}'",
            "sh -c 'printf %s \"{}\"' name",
            "env -i sh -c 'printf %s {}'",
            "env -i \\\n  bash -c 'printf %s \"{}\"'",
            "x=`env -i sh -c 'printf %s {}'`; printf %s \"$x\"",
            "x=\"it's\"; printf %s {} # don't\ntrue",
            "printf %s \"$(printf %s '{}')\"",
            "(printf %s \\' >/dev/null; printf %s {})",
            "x=`printf %s {}`; printf %s \"${x}\"",
            ": $((1 << (2))); head -c -1 <<END\n{}\nEND",
            ": <<'END'\nit's\nEND\nprintf %s {}",
        ];
        let parts = [
            "$(echo run)",
            "`echo run`",
            "'",
            "\"",
            "\\",
            "; echo run",
            " ",
            "*",
            "$HOME",
            "\n",
            "{}",
            "#",
            "%s",
            "-",
            "\u{e9}",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for (code, shell) in codes.iter().flat_map(|code| [(code, "sh"), (code, "bash")]) {
            for _ in 0..8 {
                let entry = (0..4).map(|_| random.choice(parts).unwrap()).collect::<String>() + ".";
                assert_eq!(run(shell, code, entry.as_bytes()).as_bstr(), entry, "{shell} -c {code:?}");
            }
        }
    }

    #[test]
    fn code_without_placeholders_is_never_changed() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3_000 {
            let code: Vec<u8> =
                (0..random.usize(0..14)).map(|_| random.choice(*b"$(){'\"`\\<#\n a-").unwrap()).collect();
            assert_eq!(
                template(&code, &Placeholders::new(true, &[]), true).unwrap().0.as_literal(),
                Some(&code[..])
            );
        }
    }

    #[test]
    fn the_code_of_a_shell_is_found_among_its_options() {
        let position = |line: &str| code_position(&line.split(' ').map(str::as_bytes).collect::<Vec<_>>());
        assert_eq!(position("sh -c x"), Some(2));
        assert_eq!(position("env A=1 /bin/bash --norc -euo pipefail -lc x y"), Some(7));
        assert_eq!(position("bash script -c x"), None);
        assert_eq!(position("grep -c x"), None);
    }
}
