//! Defaults and profiles: TOML files of the site, the user and the project, whose keys are the options of jobs.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use toml::de::DeTable;

use crate::error::{Result, refuse};
use crate::input::{Input, unreadable};
use crate::options::{Options, from_words};
use crate::submitter::Submitter;
use crate::toml_file::{self, File, suggestion};

/// As the name of a profile, it leaves all files unread.
pub const NONE: &str = "none";
const PROJECT_FILE: &str = ".berth.toml";
const MAX_BYTES: u64 = 1 << 20;
/// These say what a job is, and not how it runs.
const OF_ONE_JOB: &str = "array each-line each-file commands table sweep no-header null batch shell workflow \
    after after-any after-each open stream";

pub struct Source {
    /// `site`, `user` or `project`.
    pub level: &'static str,
    pub path: PathBuf,
    /// Why it has not been read.
    pub obstacle: Option<&'static str>,
}

pub struct Setting {
    /// An option's name. Each name in a table such as `env` is a setting of its own, as in `env.NAME`.
    pub key: String,
    /// The flags that say the same.
    pub flags: Vec<OsString>,
    pub path: PathBuf,
    pub line: usize,
    pub is_of_profile: bool,
}

#[derive(Default)]
pub struct Defaults {
    pub sources: Vec<Source>,
    /// Those that hold.
    pub settings: Vec<Setting>,
    pub profiles: BTreeSet<String>,
}

/// Lays `options` over the defaults.
pub(crate) fn beneath(options: Options, submitter: &Submitter) -> Result<Options> {
    match Defaults::read(options.profile.as_deref(), submitter)?.settings {
        settings if settings.is_empty() => Ok(options),
        settings => Ok(options
            .over(&from_words(&Vec::from_iter(settings.into_iter().flat_map(|setting| setting.flags)))?)),
    }
}

impl Defaults {
    /// A later file wins over an earlier one, and a profile in any of them over all that is in none.
    pub fn read(profile: Option<&str>, submitter: &Submitter) -> Result<Self> {
        let mut defaults = Self::default();
        if profile == Some(NONE) {
            return Ok(defaults);
        }
        let site = submitter.variable(b"BERTH_SITE_CONFIG").filter(|path| !path.is_empty());
        let paths = [
            ("site", site.map(|path| OsStr::from_bytes(path).into())),
            (
                "user",
                submitter.folder("XDG_CONFIG_HOME", ".config").map(|folder| folder.join("berth/config.toml")),
            ),
            ("project", Some(PROJECT_FILE.into())),
        ];
        for (level, path) in paths.into_iter().filter_map(|(level, path)| Some((level, path?))) {
            let obstacle = defaults.add_file(level, &path, profile, submitter)?;
            defaults.sources.push(Source { level, path, obstacle });
        }
        if let Some(name) = profile.filter(|name| !defaults.profiles.contains(*name)) {
            let near = Some(suggestion(name, defaults.profiles.iter().map(String::as_str)))
                .filter(|near| !near.is_empty());
            refuse!(
                "there is no [profile.{name}]{}",
                near.unwrap_or("; `berth config` lists the files and their profiles".into())
            );
        }
        let mut all = std::mem::take(&mut defaults.settings);
        all.sort_by_key(|setting| setting.is_of_profile);
        for setting in all {
            defaults.settings.retain(|earlier| earlier.key != setting.key);
            defaults.settings.push(setting);
        }
        Ok(defaults)
    }

    /// Gives why it is not read.
    fn add_file(
        &mut self,
        level: &str,
        path: &Path,
        profile: Option<&str>,
        submitter: &Submitter,
    ) -> Result<Option<&'static str>> {
        let name = path.display().to_string();
        // Its --setup would run as us. What is checked is what was opened, and the link that has led there.
        let is_foreign =
            |found: &fs::Metadata| level == "project" && found.uid() != nix::unistd::geteuid().as_raw();
        let opened = match fs::symlink_metadata(path) {
            Ok(found) if is_foreign(&found) => Ok(None),
            Err(error)
                if level != "site"
                    && matches!(
                        error.kind(),
                        ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::PermissionDenied
                    ) =>
            {
                return Ok(Some("there is none"));
            }
            _ => fs::File::open(path).and_then(|file| Ok((!is_foreign(&file.metadata()?)).then_some(file))),
        };
        let Some(opened) = opened.map_err(|error| unreadable(&name, error))? else {
            submitter.warn(format!(
                "{name} belongs to another user, so it is not read; a copy of your own would be"
            ));
            return Ok(Some("it belongs to another user"));
        };
        let text = toml_file::text_of(&mut Input::new(name.clone(), opened), MAX_BYTES, "")?;
        let file = File { name: &name, text: &text, start: 0, submitter };
        let top = DeTable::parse(&text).map_err(|error| file.syntax_error(&error))?.into_inner();
        self.add_table(&file, path, &top, false)?;
        let Some(profiles) = top.get("profile") else { return Ok(None) };
        let malformed =
            |span| file.error(span, "a profile is a table such as [profile.gpu], and --profile chooses it");
        for (name, table) in profiles.get_ref().as_table().ok_or_else(|| malformed(profiles.span()))? {
            let table = table.get_ref().as_table().ok_or_else(|| malformed(name.span()))?;
            self.profiles.insert(name.get_ref().to_string());
            (profile == Some(name.get_ref()))
                .then(|| self.add_table(&file, path, table, true))
                .transpose()?;
        }
        Ok(None)
    }

    fn add_table(&mut self, file: &File, path: &Path, table: &DeTable, is_of_profile: bool) -> Result<()> {
        let mut pairs =
            Vec::from_iter(table.iter().filter(|(key, _)| is_of_profile || key.get_ref() != "profile"));
        pairs.sort_by_key(|(key, _)| key.span().start);
        for (written, value) in pairs {
            let key = written.get_ref().replace('_', "-").replace("cpus", "cores");
            if key == "profile" || OF_ONE_JOB.split(' ').any(|own| own == key) {
                return Err(file
                    .error(written.span(), &format!("`{key}` belongs to one job, and cannot be a default")));
            }
            let (flags, line) = (file.flags(written.get_ref(), value)?, file.line_at(written.span().start));
            let setting = |key, flags| Setting { key, flags, path: path.to_owned(), line, is_of_profile };
            match value.get_ref().as_table() {
                Some(names) => self.settings.extend(
                    names.keys().zip(flags).map(|(name, flag)| setting(format!("{key}.{name}"), vec![flag])),
                ),
                None => self.settings.push(setting(key, flags)),
            }
        }
        file.options::<Options>(table, &["profile"]).map(drop)
    }
}
