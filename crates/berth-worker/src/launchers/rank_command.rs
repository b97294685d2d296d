//! The two hidden commands that stand between a launcher and the program.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use berth_core::job::Launcher;
use berth_host::procfs::OWN_PROGRAM;

/// `__rank KEY LAUNCHER CMD…`
pub const RANK_COMMAND: &str = "__rank";
/// `__ranks FOLDER CMD…`
pub const RANKS_COMMAND: &str = "__ranks";

/// Launchers take a lone colon for the start of another program. So words that consist of colons
/// get one more, which the step takes off.
pub(crate) fn is_colons(word: &[u8]) -> bool {
    !word.is_empty() && word.iter().all(|byte| *byte == b':')
}

/// What a launcher starts as each rank.
pub(crate) fn command(berth: &Path, key: u64, launcher: Launcher, argv: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    let own = [
        berth.as_os_str().as_bytes().into(),
        RANK_COMMAND.into(),
        format!("{key:016x}").into(),
        launcher.name().into(),
    ];
    own.into_iter()
        .chain(argv.into_iter().map(|word| if is_colons(&word) { [&word, &b":"[..]].concat() } else { word }))
        .collect()
}

/// What starts one node's ranks where there is no launcher.
pub(crate) fn local_command(folder: &Path, argv: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    [OWN_PROGRAM.into(), RANKS_COMMAND.into(), folder.as_os_str().as_bytes().into()]
        .into_iter()
        .chain(argv)
        .collect()
}
