//! The shell that runs shell text.

use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::LazyLock;

use berth_core::job::Program;

/// An image may have its bash anywhere, or none.
const IN_A_CONTAINER: [&str; 4] =
    ["/bin/sh", "-c", r#"command -v bash >/dev/null && exec bash --norc "$@"; exec /bin/sh "$@""#, "sh"];

pub fn words_for(program: &Program) -> Vec<Vec<u8>> {
    if program.container.is_some() { IN_A_CONTAINER.map(Vec::from).into() } else { BASH_OR_SH.clone() }
}

/// The words that take the place of `/bin/sh`. The options keep what text that was written for
/// `/bin/sh` relies on, and `--norc` keeps bash from taking a worker under `ssh` for a login.
pub static BASH_OR_SH: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let search_path = [b"/bin:/usr/bin:", std::env::var_os("PATH").unwrap_or_default().as_bytes()].concat();
    let sh = std::fs::canonicalize("/bin/sh").unwrap_or_default();
    let Ok(bash) = berth_host::find_program(b"bash", Some(&search_path), b"/") else {
        return vec![b"/bin/sh".into()];
    };
    // Only dash's `echo` reads backslashes unasked.
    let options =
        ["expand_aliases", "inherit_errexit"].into_iter().chain(sh.ends_with("dash").then_some("xpg_echo"));
    let options = ["--norc"].into_iter().chain(options.flat_map(|option| ["-O", option]));
    [bash.into_os_string().into_vec()].into_iter().chain(options.map(Into::into)).collect()
});
