//! The help, the man pages and the completions.

use crate::support::*;

#[test]
fn the_common_options_fit_one_screen_and_all_exist() {
    let sh = Shell::new();
    for command in ["run", "submit"] {
        let (brief, whole) =
            (sh.out(&format!("berth {command} --help")), sh.out(&format!("berth {command} --help-all")));
        assert!(brief.lines().count() < 24 && brief.lines().all(|line| line.len() <= 80), "{brief}");
        assert_eq!(sh.out(&format!("berth {command} --cores 2 -h")), brief);
        assert_eq!(sh.out(&format!("berth help {command}")), whole);
        let named = brief.split_whitespace().filter(|word| word.starts_with("--") && word.len() > 2);
        for option in named {
            assert!(whole.contains(&format!(" {option} ")), "{option}");
        }
        assert!(whole.contains("--max-requeues") && !brief.contains("--max-requeues"));
    }
}

#[test]
fn the_examples_in_the_help_are_accepted() {
    let sh = Shell::new();
    let _server = sh.server();
    sh.write("files.txt", "a\n").out("printf '#!/bin/sh\n' | tee sim mpi-app; chmod +x sim mpi-app");
    let help = sh.out("berth run --help; berth submit --help");
    let examples: Vec<_> = help.lines().filter(|line| line.starts_with("  berth ")).collect();
    assert_eq!(examples.len(), 6);
    sh.out("berth submit --name mesh -- true");
    let dry = format!(" --dry-run --topology {} -- ", crate_file("tests/data/polaris.xml").display());
    for example in examples {
        sh.run(&example.replace(" --wait", "").replace(" -- ", &dry)).exits(0);
    }
}

#[test]
fn man_pages_and_completions_have_every_option() {
    let sh = Shell::new();
    sh.out("berth __manuals man");
    assert!(sh.out("cat man/berth-run.1").contains(r"max\-requeues"));
    assert!(sh.out("cat man/berth-worker-start.1").contains(r"all\-nodes"));
    let completions = sh.out("berth completions bash");
    assert!(completions.contains("--max-requeues") && completions.contains("--all-nodes"));
}
