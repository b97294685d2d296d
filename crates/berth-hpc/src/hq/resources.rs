//! What tasks ask for and workers offer, as flags of Berth's.

use std::collections::BTreeMap;
use std::ffi::OsString;

use berth_core::job::{Template, Value};

use super::context::{Words, unsupported};
use crate::error::{Result, refuse};

/// 128 TiB. A larger number was meant as bytes, as HyperQueue once read it, and would wait for ever.
const MOST_MIB: f64 = (1u64 << 27) as f64;
/// Each item is named in every message about its worker.
const MOST_ITEMS: u32 = 10_000;

fn is_gpu(name: &str) -> bool {
    matches!(name, "gpus" | "gpus/nvidia" | "gpus/amd")
}

fn size(amount: &str) -> Result<String> {
    match amount.parse::<f64>() {
        Ok(mib) if mib >= MOST_MIB => refuse!("mem={amount} is more than any node has; a bare number is MiB"),
        Ok(_) => Ok(format!("{amount}M")),
        Err(_) => Ok(amount.into()),
    }
}

fn named(text: &str) -> Result<(&str, &str)> {
    let Some((name, value)) = text.split_once('=') else {
        refuse!("--resource takes NAME=AMOUNT, not `{text}`")
    };
    Ok((name.trim(), value.trim()))
}

fn amount_and_strategy(value: &str) -> (&str, &str) {
    value.split_once(' ').map_or((value, "compact"), |(amount, rest)| (amount, rest.trim()))
}

/// What a task is told of each resource: the request, and the items that it got.
pub fn variables(requests: impl Iterator<Item = String>) -> Result<Vec<(String, Template)>> {
    let mut values = BTreeMap::from([("cpus".to_owned(), "1".to_owned())]);
    for text in requests {
        named(&text).map(|(name, value)| values.insert(name.into(), value.into()))?;
    }
    let (mut variables, mut custom) = (Vec::new(), 0..);
    for (name, value) in &values {
        let (amount, strategy) = amount_and_strategy(value);
        let request = if amount == "all" { amount.into() } else { format!("{amount} {strategy}") };
        let items = match name.as_str() {
            "mem" => None,
            "cpus" => Some(Value::Cpus),
            _ if is_gpu(name) => Some(Value::Gpus),
            _ => custom.next().map(Value::Items),
        };
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        variables.push((format!("HQ_RESOURCE_REQUEST_{name}"), Template::literal(request)));
        variables.extend(items.map(|items| (format!("HQ_RESOURCE_VALUES_{name}"), Template::value(items))));
    }
    Ok(variables)
}

/// From `NAME=AMOUNT`, where CPUs may have a strategy after the amount.
pub fn request(text: &str) -> Result<Vec<OsString>> {
    let (name, value) = named(text)?;
    let (amount, strategy) = amount_and_strategy(value);
    let words = match (name, strategy) {
        ("cpus", "compact") => Words::default().with("cores", [amount]),
        ("cpus", "compact!") => Words::of("--place=numa").with("cores", [amount]),
        ("cpus", "scatter") => Words::of("--place=spread").with("cores", [amount]),
        ("mem", "compact") => Words::default().with("mem", [size(amount)?]),
        (_, "compact") if is_gpu(name) => Words::default().with("gpus", [amount]),
        (_, "compact") => Words::default().with("resource", [format!("{name}={amount}")]),
        _ => refuse!("{}", unsupported(&format!("the strategy `{strategy}` for {name}"))),
    };
    Ok(words.0)
}

/// From `NAME=sum(N)`, `NAME=[a,b]` or `NAME=range(1-4)`.
pub fn offer(text: &str) -> Result<Vec<OsString>> {
    let (name, value) = named(text)?;
    let inside = |function: &str| value.strip_prefix(function)?.strip_prefix('(')?.strip_suffix(')');
    let range = inside("range").and_then(|range| range.split_once('-'));
    let range =
        range.and_then(|(first, last)| Some(first.trim().parse::<u32>().ok()?..=last.trim().parse().ok()?));
    let supply = match (name, inside("sum"), range) {
        ("mem", sum, None) => return Ok(Words::default().with("use-mem", [size(sum.unwrap_or(value))?]).0),
        _ if is_gpu(name) => {
            refuse!(
                "{}; it finds GPUs itself, within CUDA_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES",
                unsupported(&format!("offering `{name}`"))
            )
        }
        (_, Some(sum), _) => sum.to_owned(),
        (_, _, Some(range)) if range.end().saturating_sub(*range.start()) >= MOST_ITEMS => {
            refuse!("`{name}` can have at most {MOST_ITEMS} items; use sum(N)")
        }
        (_, _, Some(range)) => {
            format!("[{}]", range.map(|item| item.to_string()).collect::<Vec<_>>().join(","))
        }
        _ if value.starts_with("[[") => refuse!("{}", unsupported(&format!("groups of `{name}`"))),
        _ => value.replace('"', ""),
    };
    Ok(Words::default().with("provide", [format!("{name}={supply}")]).0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_offers_each_of_its_items() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let first = random.u32(..u32::MAX - 9);
            let items: Vec<String> =
                (first..=first + random.u32(0..9)).map(|item| item.to_string()).collect();
            let expected = [OsString::from(format!("--provide=x=[{}]", items.join(",")))];
            assert_eq!(offer(&format!("x=range({first}-{})", items[items.len() - 1])).unwrap(), expected);
            assert_eq!(offer(&format!("x = [\"{}\"]", items.join("\",\""))).unwrap(), expected);
        }
        assert!(offer("x=range(0-4294967295)").is_err());
    }

    #[test]
    fn no_text_becomes_another_flag() {
        let pieces =
            ["mem", "cpus", "gpus", "=", "=", " ", "--shell", "sum(", "range(", ")", "[", "-", "7", "é"];
        let known = ["--cores=", "--place=", "--mem=", "--gpus=", "--resource=", "--use-mem=", "--provide="];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let text: String = (0..random.usize(0..7)).map(|_| random.choice(pieces).unwrap()).collect();
            for word in [request(&text), offer(&text)].into_iter().flatten().flatten() {
                assert!(known.iter().any(|flag| word.to_string_lossy().starts_with(flag)), "{text}");
            }
        }
    }
}
