//! `~` and variables in paths that no shell has expanded.

use crate::support::*;

#[test]
fn they_are_expanded_wherever_a_path_is_written() {
    for start in ["~", "$HOME", "${HOME}"] {
        let sh = Shell::new();
        sh.write("lines", "a\n").write("tool", "#!/bin/sh\npwd\n").out("chmod +x tool; mkdir here there");
        sh.write(
            "here/j.sh",
            format!(
                "#BERTH --each-line {start}/lines --stderr {start}/e/{{}} --cwd {start}/there\npwd >&2\n"
            ),
        );
        sh.write(
            "here/flow.toml",
            format!(
                "[[task]]\nname = 'a'\ncommand = ['{start}/tool']\neach-line = '{start}/lines'\n\
                 cwd = '{start}/w/{{}}'\nstdout = '{start}/f/{{}}'\n"
            ),
        );
        sh.out(&format!(
            "set -e; cd here; berth run --dir='{start}/d' --stdout '{start}/o/{{task}}' -- echo typed
            berth run j.sh; berth run --workflow flow.toml"
        ));
        let home = sh.out("cd; pwd -P").trim().to_owned();
        assert_eq!(
            sh.out("cat o/1 e/a f/a; ls here d/berth.db"),
            format!("typed\n{home}/there\n{home}/w/a\nd/berth.db\n\nhere:\nflow.toml\nj.sh\n")
        );
    }
}

#[test]
fn a_variable_that_is_not_set_is_named() {
    let sh = Shell::new();
    sh.refuses("berth run --stdout '$SCRATCH/o' -- true", "the variable SCRATCH, which is not set here");
    sh.run("berth run --stdout 'o.$BERTH_TASK' -- echo a").exits(0).says("`$BERTH_TASK` stays in the path");
    sh.run("berth run --dir 'it is $here' -- echo b").exits(0).says("`$here` stays in the path");
    assert_eq!(sh.out("cat 'o.$BERTH_TASK'; berth log --dir 'it is $here' 2>&1"), "a\nb\n");
}

#[test]
fn they_can_be_meant_as_text_and_are_never_expanded_in_a_value() {
    let sh = Shell::new();
    sh.write("lines", "$HOME\n~\n");
    sh.out(r"set -e; berth run --stdout './~/a' -- echo 1; berth run --stdout '\$HOME/b' -- echo 2");
    sh.out("berth run --each-line lines --stdout '{}/c' -- echo {task}");
    assert_eq!(sh.out(r"cat ./~/a \$HOME/b \$HOME/c ./~/c"), "1\n2\n1\n2\n");
}

#[test]
fn in_a_file_what_is_no_path_stays_and_is_named() {
    let sh = Shell::new();
    sh.write("j.sh", "#BERTH --env DATA=~/data\necho \"$DATA\"\n");
    sh.write("flow.toml", "[[task]]\nname = 'a'\ncommand = ['echo', '~/data']\n");
    for job in ["j.sh", "--workflow flow.toml"] {
        assert_eq!(
            sh.run(&format!("berth run {job}")).exits(0).says("no ~ or $ expanded").stdout,
            "~/data\n"
        );
    }
}
