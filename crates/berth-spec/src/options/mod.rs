//! The one definition of every option. Flags, `#BERTH` lines and workflow files are all parsed by it.

mod duration;
mod job;
mod ranks;
mod selection;
mod site;
mod terms;
mod values;

pub use self::duration::duration;
pub use self::job::{Export, Inputs, Options, Source, TaskOptions, from_words, in_one_line, try_from_words};
pub(crate) use self::ranks::as_words;
pub use self::selection::{Selection, TaskRef};
pub use self::site::SiteOptions;
pub use self::terms::{RequestOptions, TermOptions};
pub use self::values::resource_name;

/// Builds `$own` laid over `$base`: the listed options are taken from `$base` where `$own` lacks
/// them, and the compiler insists that every other field is given a rule.
#[macro_export]
macro_rules! overlay {
    ($own:ident, $base:ident; $($option:ident),*; $($field:ident: $rule:expr),*) => {
        Self { $($option: $own.$option.or_else(|| $base.$option.clone()),)* $($field: $rule),* }
    };
}
