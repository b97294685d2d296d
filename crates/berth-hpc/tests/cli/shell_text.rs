//! Text for a shell: which shell runs it, and how values reach it.

use crate::support::*;

/// What the text prints as `--shell`, as a line of `--commands`, and in a workflow.
#[track_caller]
fn prints(sh: &Shell, before: &str, options: &str, text: &str, expected: &str) {
    sh.write("text", text).write("flow.toml", format!("[[task]]\nname = 'a'\nshell = '''\n{text}\n'''\n"));
    for source in [r#"--shell "$(cat text)""#, "--commands text", "--workflow flow.toml"] {
        let ran = sh.run(&format!("{before} berth run {options} {source}")).exits(0);
        assert_eq!((&*ran.stdout, &*ran.stderr), (expected, ""), "{text} as {source}");
    }
}

#[test]
fn it_is_written_for_bash() {
    let sh = Shell::new();
    sh.write("settings", "A=sourced\n").write("inner", "#!/bin/bash\nmodule load inner\n");
    sh.write("bare", "module load bare\n").out("chmod +x inner bare");
    let cases = [
        ("ls settings nothing &> log; wc -l < log", "2\n"),
        ("[[ abc == a* ]] && echo matches", "matches\n"),
        ("source settings; echo $A", "sourced\n"),
        ("paste <(echo a) <(echo b)", "a\tb\n"),
        ("set -o pipefail; false | true || echo noticed", "noticed\n"),
        ("list=(a b); echo ${list[1]} x{1..2} $'t\\x41'", "b x1 x2 tA\n"),
        ("module load gcc; ./inner; bash inner; ./bare", "load gcc\nload inner\nload inner\nload bare\n"),
    ];
    for (text, expected) in cases {
        prints(&sh, r#"module() { echo "$@"; }; export -f module;"#, "", text, expected);
    }
}

#[test]
fn text_for_sh_keeps_its_result() {
    let sh = Shell::new();
    let texts = [
        r#"echo "a\tb\\c"; echo 'one\ntwo'; echo 'stop\c'; echo -n here"#,
        "set -e; (x=$(false; echo went on); echo \"[$x]\") & wait $! || echo stopped",
        "alias say='echo said'; eval 'say it'",
        "x='a  b'; echo $x \"$x\" ${#x} ${y-unset} $((7 / 2)) $#",
        "trap 'echo bye' EXIT; printf '%s\\n' *.none {a} {}x",
    ];
    for text in texts {
        prints(&sh, "", "", text, &sh.write("text", text).out("sh text"));
    }
}

#[test]
fn another_shell_can_be_chosen() {
    let sh = Shell::new();
    sh.write("own", "#!/bin/sh\necho \"own $1 $2\" | head -n 1\n").out("chmod +x own");
    for program in ["./own", "'~/own'"] {
        prints(&sh, "", &format!("--shell-program {program}"), "a b", "own -c a b\n");
    }
    prints(&sh, "", "--shell-program bash", r"echo 'a\tb'", "a\\tb\n");
    sh.refuses("berth run --shell-program no-such-shell --shell true", "`no-such-shell` was not found");
}

#[test]
fn a_run_resumes_whichever_way_its_shell_is_named() {
    let sh = Shell::new();
    let job = "--dir d --array 1-2 --shell 'echo {task}; [ {task} = 1 -o -e fixed ]'";
    sh.run(&format!("berth run {job}")).exits(1);
    assert_eq!(sh.out(&format!("touch fixed; berth run --shell-program /bin/sh {job}")), "2\n");
}

#[test]
fn values_reach_a_shell_whose_wrapper_clears_the_environment() {
    let sh = Shell::new();
    let value = r#"it's $(touch no) `touch no` "a"  \ *"#;
    sh.write("t.tsv", format!("T\tn\n{value}\t4\n")).write("lines", value);
    // As `apptainer exec --cleanenv IMAGE` and `docker run IMAGE` do.
    sh.write("container", "#!/bin/sh\nshift 3; exec env -i \"$@\"\n").out("chmod +x container");
    let commands = [
        r#"--table t.tsv -- env -i sh -c 'printf %s {T}'"#,
        r#"--table t.tsv -- env -i bash -ec 'test $(({n} + 1)) = 5; printf %s "{T}"'"#,
        r#"--table t.tsv -- ./container exec --cleanenv image sh -c 'printf %s {T}'"#,
        r#"--table t.tsv --shell "./container run --rm image sh -c 'printf %s {T}'""#,
        r#"--each-line lines -- env -i /bin/sh -c 'printf %s {}'"#,
    ];
    for command in commands {
        assert_eq!(sh.out(&format!("berth run {command}")), value, "{command}");
    }
    assert!(!sh.path("no").exists());
}

#[test]
fn the_forms_of_gnu_parallel_are_refused_with_what_works() {
    let sh = Shell::new();
    sh.write("lines", "in.d/a b.txt\n");
    for (form, meant) in [("{.}", "in.d/a b"), ("{/}", "a b.txt"), ("{//}", "in.d"), ("{/.}", "a b")] {
        let said = sh.run(&format!("berth run --each-line lines -- touch {form}.out")).exits(2).stderr;
        let instead = said.split_once("write ").unwrap().1.split_once(". ").unwrap().0;
        assert_eq!(sh.out(&format!("berth run --each-line lines --shell 'printf %s {instead}'")), meant);
    }
    for command in
        ["-- echo {#}", "-- echo {} ::: a b", "--stdout {.}.out -- true", "--shell 'echo {} > {1.}'"]
    {
        sh.refuses(&format!("berth run --each-line lines {command}"), "--no-placeholders keeps it as text");
    }
    assert_eq!(sh.out("berth run --each-line lines --no-placeholders -- echo {.} :::"), "{.} :::\n");
    assert_eq!(sh.out("berth run -- echo {.}"), "{.}\n");
    sh.out("berth run --each-line lines --dry-run --shell 'ls {} | parallel echo {.}'");
}

#[test]
fn what_only_looks_like_a_placeholder_is_named() {
    let sh = Shell::new();
    sh.write("lines", "a.txt\n");
    for (arguments, words) in [
        ("-- cp {} {:root}.out", "{:root} is not a placeholder"),
        ("-- cp {} {..}.out", "{..} is not a placeholder"),
        ("--stdout out.%j -- cat {}", "%j stays in the file's name"),
        ("--stdout - -- cat {}", "a file named `-`"),
        ("--shell-program awk --shell 'print({})'", "only a POSIX shell fills in"),
    ] {
        sh.run(&format!("berth run --dry-run --each-line lines {arguments}")).exits(0).says(words);
    }
}
