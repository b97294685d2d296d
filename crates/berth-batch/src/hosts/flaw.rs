//! Errors that point at a character of a host list or an idset.

use crate::query::excerpt;

pub(crate) struct Flaw<'a> {
    /// A slice of the list, which starts where the flaw does.
    place: &'a str,
    why: String,
}

impl<'a> Flaw<'a> {
    pub(crate) fn new(place: &'a str, why: impl Into<String>) -> Self {
        Self { place, why: why.into() }
    }

    pub(crate) fn not_a_range(text: &'a str) -> Self {
        Self::new(text, format!("has {} where a number or a rising range belongs", excerpt(text)))
    }

    pub(crate) fn stray_character(list: &'a str, is_allowed: impl Fn(char) -> bool) -> Option<Self> {
        let stray = list.matches(|letter| !is_allowed(letter)).next()?;
        Some(Self::new(stray, format!("may not contain {stray:?}")))
    }

    /// The message. `list` is the text that the place was cut from, and `noun` says what that is.
    pub(crate) fn explain(self, noun: &str, list: &str) -> String {
        let before = list.char_indices().take_while(|(at, _)| list[*at..].as_ptr() < self.place.as_ptr());
        format!("the {noun} {} {} (at character {})", excerpt(list), self.why, before.count() + 1)
    }
}
