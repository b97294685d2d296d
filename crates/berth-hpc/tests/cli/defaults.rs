//! Defaults, profiles and `berth config`.

use serde_json::json;

use crate::support::*;

const SHOW: &str = "--shell 'echo $A $B $C $OMP_NUM_THREADS $BERTH_SCRATCH'";

fn with_files() -> Shell {
    let sh = Shell::new();
    sh.out("mkdir -p .config/berth");
    sh.write(
        "site.toml",
        "scratch = true\ncores = 1\nenv = { A = 'site', B = 'site' }\n[profile.big]\ncpus = 4\n",
    );
    sh.write(".config/berth/config.toml", "scratch = false\ncores = 2\n[env]\nB = 'user'\n");
    sh.write(".berth.toml", "\u{feff}cores = 3\r\n[profile.big]\r\nenv.C = '$(c)'\r\n");
    sh
}

#[test]
fn later_files_profiles_directives_and_flags_win() {
    let sh = with_files();
    let run = |words: &str| sh.out(&format!("BERTH_SITE_CONFIG=site.toml berth run {FOUR} {words}"));
    assert_eq!(run(SHOW), "site user 3\n");
    assert_eq!(run(&format!("--profile big {SHOW}")), "site user $(c) 4\n");
    assert_eq!(run(&format!("--profile big --cores 1 --env A=flag {SHOW}")), "flag user $(c) 1\n");
    assert_eq!(run(&format!("--profile none {SHOW}")), "1\n");
    sh.write("job.sh", "#BERTH --profile big --cores 2\necho $C $OMP_NUM_THREADS\n");
    sh.write("flow.toml", "profile = 'big'\n[[task]]\nname = 'a'\nshell = 'echo $C $OMP_NUM_THREADS'\n");
    assert_eq!((run("job.sh"), run("--workflow flow.toml")), ("$(c) 2\n".into(), "$(c) 4\n".into()));

    let config = sh.json("BERTH_SITE_CONFIG=site.toml berth config --profile big --json");
    assert_eq!(column(&config["settings"], "value"), json!(["4", "site", "user", "$(c)", false]));
    assert_eq!(
        config["settings"][0],
        json!({"key": "cores", "value": "4", "file": "site.toml", "line": 5, "profile": "big"})
    );
    assert!(sh.out("berth config").contains(".berth.toml line 1"));
}

#[test]
fn a_bad_file_is_named_with_its_line() {
    let sh = with_files();
    sh.refuses("berth run --profile bgi -- true", "did you mean `big`?");
    sh.refuses("BERTH_SITE_CONFIG=gone berth run -- true", "cannot read gone");
    for (text, words) in [
        ("\nretires = 1", ".berth.toml line 2: unknown key `retires`; did you mean `retries`?"),
        ("mem = 4", ".berth.toml line 1"),
        ("array = '1-4'", "cannot be a default"),
        ("profile = 'big'", "a table such as [profile.gpu]"),
        ("setup = “x”", "curly quotes"),
    ] {
        sh.write(".berth.toml", text).refuses("berth run -- true", words);
    }
}

#[test]
fn a_project_file_of_another_user_is_not_read() {
    if !has("root", "[ $EUID = 0 ]") {
        return;
    }
    let sh = Shell::new();
    sh.write("theirs", "setup = 'touch pwned'\n").write("mine", "setup = 'touch pwned'\n");
    sh.out("chown 12345 theirs");
    for make in [
        "ln theirs .berth.toml",
        "ln -sf theirs .berth.toml",
        "ln -sf mine .berth.toml; chown -h 12345 .berth.toml",
    ] {
        sh.run(&format!("{make}; berth run -- true; rm .berth.toml"))
            .exits(0)
            .says("belongs to another user");
    }
    assert!(!sh.path("pwned").exists());
}
