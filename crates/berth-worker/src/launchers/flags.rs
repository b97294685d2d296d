//! What a user's own arguments for a launcher say.

use berth_core::Bytes;
use berth_core::job::Launcher;
use bstr::ByteSlice;

/// The first of these flags among a user's arguments, with its value.
pub(crate) fn has_flag<'a>(
    arguments: &'a [Bytes],
    flags: &[&'static str],
) -> Option<(&'static str, &'a [u8])> {
    arguments.iter().enumerate().find_map(|(position, argument)| {
        let next = || arguments.get(position + 1).map_or(&[][..], |next| &next[..]);
        let (name, value) = argument.split_once_str("=").unwrap_or_else(|| (argument, next()));
        Some((*flags.iter().find(|flag| flag.as_bytes() == name)?, value))
    })
}

/// The flag by which a user has taken the binding into their own hands.
pub(crate) fn binding_flag(launcher: Launcher, arguments: &[Bytes]) -> Option<(&'static str, &[u8])> {
    let flags: &[&str] = match launcher {
        Launcher::None | Launcher::Builtin => &[],
        Launcher::OpenMpi => {
            &["--bind-to", "-bind-to", "--cpu-set", "--cpu-list", "--rankfile", "-rf", "--map-by", "-map-by"]
        }
        Launcher::Hydra => &["-bind-to", "--bind-to", "-binding"],
        Launcher::Srun => &["--cpu-bind", "--cpu_bind", "--hint"],
        Launcher::Pals => &["--cpu-bind"],
    };
    has_flag(arguments, flags)
}
