//! Tables and other input files, as people and programs save them.

use crate::support::*;

const SHOW: &str = "berth run -k --table t -- printf '[%s|%s]' {a} {b}";

#[test]
fn rows_are_read_as_meant_and_what_is_odd_is_named() {
    let sh = Shell::new();
    let cases = [
        (
            "a\tb\n\"5 inch\t1\n7\"\t2\n",
            "[\"5 inch|1][7\"|2]",
            "t line 2 has a field that starts with a stray",
        ),
        ("a\tb\n1\t\"x\n2\ty\n", "[1|\"x][2|y]", "t line 2 has a field that starts with a stray"),
        ("a\tb\n5\" disk\t1\n7\"\t2\n", "[5\" disk|1][7\"|2]", ""),
        ("a\tb\n\"say \"\"hi\"\"\"\t1\n", "[say \"hi\"|1]", ""),
        ("a,b\n1,2\n# old, wrong\n#3,4\n\"#5\",6\n", "[1|2][#5|6]", "t line 3 starts with #"),
        ("# made by hand\na,b\n1,2\n", "[1|2]", "the header of t is on line 2"),
        ("a,b\n#f00,red\n#0f0,green\n", "[#f00|red][#0f0|green]", ""),
        ("a,b\n1,2\na,b\n3,4\n", "[1|2][3|4]", "t line 3 repeats the header"),
        ("\u{feff}a,b\r\n1,2\r\n\u{feff}a,b\r\n3,4\r\n", "[1|2][3|4]", "t line 3 repeats the header"),
        ("a,b\n1,2 \n", "[1|2 ]", "t line 2 has \"2 \", which tasks get as it is"),
        ("a,b\nx,1\nTotal,1\n", "[x|1][Total|1]", "t line 3 looks like a sum of the other rows"),
        ("a,b\n,m/s\nx,1\ny,2\n", "[|m/s][x|1][y|2]", "t line 2 has no numbers, unlike the rows below"),
        ("a,b\n# ,m/s\nx,1\ny,2\n", "[x|1][y|2]", "t line 2 starts with #"),
        ("a,b\n0,auto\n1,1\n2,2\n", "[0|auto][1|1][2|2]", ""),
        ("a, b\n1, 2\n", "[1|2]", ""),
    ];
    for (text, rows, words) in cases {
        let ran = sh.write("t", text).run(SHOW).exits(0).says(words);
        assert_eq!((&*ran.stdout, ran.stderr.is_empty()), (rows, words.is_empty()), "{text:?}: {ran:?}");
    }
}

#[test]
fn no_first_row_is_lost_in_silence() {
    let sh = Shell::new();
    sh.write("numbers", "1,0.5\n2,0.7\n").write("words", "s1,fast\ns2,slow\n");
    sh.refuses(
        "berth run --table numbers -- echo {}",
        "looks like data and not like a header; add --no-header",
    );
    sh.run("berth run --table words -- echo {}").exits(0).says("(`s1,fast`) is taken as the header");
    sh.run("berth run --table numbers -- echo {1}").exits(0).says("if it is data, add --no-header");
    sh.refuses("berth run --table words -- echo {1} {2}", "--no-header numbers the columns");
    assert_eq!(sh.out("berth run -k --table words --no-header -- echo {2} {1}"), "fast s1\nslow s2\n");
}

#[test]
fn a_command_that_names_no_column_is_refused() {
    let sh = Shell::new();
    sh.write("t", "Sample,Rate\ns1,2\n");
    for command in ["-- echo {sample}", "--shell 'echo {name} {task}'", "--stdout {name}.out -- true"] {
        sh.refuses(&format!("berth run --table t {command}"), "but only {Sample}, {Rate}");
    }
    assert_eq!(sh.out("berth run --table t --no-placeholders -- echo {name}"), "{name}\n");
    assert_eq!(sh.out(r#"berth run --table t --shell "echo {} | awk -F, '{print \$2}'""#), "2\n");
}

#[test]
fn what_cannot_be_read_is_refused_with_its_cause() {
    let sh = Shell::new();
    let cases: [(&[u8], &str); 4] = [
        (b"PK\x03\x04\x14\0\x06\0", "t is a spreadsheet's own file"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0", "t is a spreadsheet's own file"),
        (b"a,b\n1,2\nb,a\n3,4\n", "t line 3 repeats the header in another order"),
        (b"a,b\n1,\"2\n3,4\n", "t line 2 opens a quote that is never closed"),
    ];
    cases.iter().for_each(|(bytes, words)| sh.write("t", bytes).refuses(SHOW, words));
}

#[test]
fn limits_come_before_the_memory_is_taken() {
    let sh = Shell::new();
    let run = "(ulimit -v 1000000; berth run";
    let endless = "{ printf 'a,b\\n1,\"2\\n'; yes 3,4 || :; } |";
    sh.refuses(&format!("{endless} {run} --table - -- echo {{a}})"), "line 2 opens a quote");
    sh.refuses(&format!("{{ yes | tr -d '\\n' || :; }} | {run} --table - -- true)"), "line 1 is longer than");
    sh.write("line", "x".repeat(99_000)).write("braces", "{}".repeat(30_000));
    for command in
        ["-- echo $(cat braces)", "--env A=$(cat braces) -- true", "--stdout $(cat braces) -- true"]
    {
        sh.refuses(&format!("{run} --each-line line {command})"), "would be longer than the limit");
    }
}

#[test]
fn odd_lines_are_named() {
    let sh = Shell::new();
    for (text, words) in [("a \n", "line 1 starts or ends with a space"), ("# a\n", "looks like a comment")] {
        let ran = sh.write("lines", text).run("berth run --each-line lines -- echo {}").exits(0);
        assert_eq!(ran.says(words).stdout, text);
    }
}

#[test]
fn a_workflow_from_windows_leaves_no_cr_in_its_strings() {
    let sh = Shell::new();
    let flow =
        "[[task]]\nname = 'a'\nenv = { A = '''x\ny''' }\nshell = \"\"\"\necho one\necho \"$A\"\n\"\"\"\n";
    sh.write("flow.toml", flow.replace('\n', "\r\n"));
    assert_eq!(sh.out("berth run --workflow flow.toml"), "one\nx\ny\n");
}

#[test]
fn a_workflow_pasted_from_a_page_is_refused_with_what_cannot_be_seen() {
    let sh = Shell::new();
    for (line, words) in [("name\u{a0}= 'a'", "a no-break space"), ("name = “a”", "curly quotes")] {
        sh.write("flow.toml", format!("[[task]]\n{line}\nshell = 'true'\n"));
        sh.run("berth run --workflow flow.toml").exits(2).says("flow.toml line 2").says(words);
    }
}

#[test]
fn a_column_that_the_shell_has_split_is_refused() {
    let sh = Shell::new();
    sh.write("p.csv", "Sample ID,x\na,1\n");
    sh.refuses("berth run --table p.csv -- echo in/{Sample ID:stem}.fq {x}", "write '{Sample ID}' in quotes");
    assert_eq!(sh.out("berth run --table p.csv -- echo '{Sample ID}' { {x} }"), "a { 1 }\n");
}

#[test]
fn a_bare_resume_says_that_it_has_not_read_the_table() {
    let sh = Shell::new();
    sh.write("p.csv", "x\n1\n").out("berth run --dir d --table p.csv -- true {x}");
    sh.write("p.csv", "x\n2\n").run("berth run --dir d").exits(0).says("repeat the whole command");
}
