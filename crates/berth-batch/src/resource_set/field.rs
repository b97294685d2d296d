//! A JSON value that knows its path, so that every error can name it.

use std::fmt::Display;

use serde_json::{Map, Value};

pub(super) struct Field<'a> {
    value: &'a Value,
    /// Such as `execution.R_lite[1].rank`. Empty for the whole document.
    path: String,
}

impl<'a> Field<'a> {
    pub(super) fn root(value: &'a Value) -> Self {
        Self { value, path: String::new() }
    }

    pub(super) fn error(&self, why: impl Display) -> String {
        if self.path.is_empty() { why.to_string() } else { format!("{}: {why}", self.path) }
    }

    /// A `null` counts as absent.
    pub(super) fn optional(&self, key: &str) -> Result<Option<Self>, String> {
        let value = self.object()?.get(key).filter(|value| !value.is_null());
        Ok(value.map(|value| Self { value, path: self.path_of(key) }))
    }

    pub(super) fn required(&self, key: &str) -> Result<Self, String> {
        self.optional(key)?.ok_or_else(|| format!("{} is missing", self.path_of(key)))
    }

    pub(super) fn items(&self) -> Result<impl Iterator<Item = Self>, String> {
        let items = self.value.as_array().ok_or_else(|| self.expected("an array"))?;
        let item = |(index, value)| Self { value, path: format!("{}[{index}]", self.path) };
        Ok(items.iter().enumerate().map(item))
    }

    pub(super) fn object(&self) -> Result<&'a Map<String, Value>, String> {
        self.value.as_object().ok_or_else(|| self.expected("an object"))
    }

    pub(super) fn text(&self) -> Result<&'a str, String> {
        self.value.as_str().ok_or_else(|| self.expected("a string in quotes"))
    }

    pub(super) fn number(&self) -> Result<f64, String> {
        self.value.as_f64().ok_or_else(|| self.expected("a number"))
    }

    pub(super) fn expected(&self, what: &str) -> String {
        let found = match self.value {
            Value::Object(_) => "an object".into(),
            Value::Array(_) => "an array".into(),
            Value::String(_) => "a string".into(),
            short => short.to_string(),
        };
        self.error(format!("expected {what}, but found {found}"))
    }

    fn path_of(&self, key: &str) -> String {
        format!("{}{}{}", self.path, if self.path.is_empty() { "" } else { "." }, key.escape_debug())
    }
}
