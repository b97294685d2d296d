//! `berth config`

use berth_spec::defaults::{Defaults, Setting, Source};
use clap::Args;
use serde_json::{Value, json};

use crate::error::{Result, SUCCESS};
use crate::global::Global;
use crate::show::{self, Table};

#[derive(Args)]
pub struct Config {
    /// Show what holds with this profile
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
}

/// A switch is true or false, and an option that is given several times is a list.
fn value(Setting { key, flags, .. }: &Setting) -> Value {
    // The flag of `env.NAME` is `--env=NAME=VALUE`.
    let parts = 2 + usize::from(key.contains('.'));
    let each = |flag: &std::ffi::OsString| {
        flag.to_string_lossy().splitn(parts, '=').nth(parts - 1).map_or(json!(true), Value::from)
    };
    match &flags[..] {
        [] => json!(false),
        [flag] => each(flag),
        several => several.iter().map(each).collect(),
    }
}

impl Config {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let Defaults { sources, mut settings, profiles } =
            Defaults::read(self.profile.as_deref(), &show::submitter())?;
        settings.sort_by(|one, other| one.key.cmp(&other.key));
        let profile_of = |setting: &Setting| self.profile.as_ref().filter(|_| setting.is_of_profile);
        if global.json {
            let setting = |setting @ Setting { key, path, line, .. }: &Setting| json!({"key": key, "value": value(setting), "file": path.to_string_lossy(), "line": line, "profile": profile_of(setting)});
            let file = |Source { level, path, obstacle }: &Source| json!({"level": level, "path": path.to_string_lossy(), "read": obstacle.is_none()});
            let (settings, files) =
                (Value::from_iter(settings.iter().map(setting)), Value::from_iter(sources.iter().map(file)));
            return show::print(json!({"settings": settings, "files": files, "profiles": profiles}))
                .map(|()| SUCCESS);
        }
        let row = |setting: &Setting| {
            let profile = profile_of(setting).map(|name| format!(", profile {name}")).unwrap_or_default();
            let (value, from) =
                (value(setting), format!("{} line {}{profile}", setting.path.display(), setting.line));
            [setting.key.clone(), value.as_str().map_or(value.to_string(), String::from), from]
                .map(show::safe)
                .into()
        };
        Table::new(&["KEY", "VALUE", "FROM"]).print(settings.iter().map(row).collect())?;
        show::print(if settings.is_empty() { "No defaults are set.\n" } else { "" })?;
        let file = |Source { level, path, obstacle }: &Source| {
            (
                *level,
                show::safe(format!(
                    "{}{}",
                    path.display(),
                    obstacle.map(|why| format!(" ({why})")).unwrap_or_default()
                )),
            )
        };
        let mut fields = Vec::from_iter(sources.iter().map(file));
        fields.push(("profiles", show::safe(Vec::from_iter(profiles).join(", "))));
        show::fields(&fields).map(|()| SUCCESS)
    }
}
