//! Lists of ids, which may have steps and underscores, as in `1-1_000:2`.

use berth_core::IndexSet;
use berth_core::job::Array;

use crate::options::Selection;

/// A list with steps is spelled out.
const MOST_IDS: u64 = 1_000_000;

pub fn array(text: &str) -> Result<Array, String> {
    text.replace('_', "").parse()
}

pub fn selection(text: &str) -> Result<Selection, String> {
    if !text.contains(':') {
        return text.replace('_', "").parse();
    }
    let ids = Some(array(text)?)
        .filter(|ids| ids.len() <= MOST_IDS)
        .ok_or(format!("it can have at most {MOST_IDS} ids"))?;
    Ok(Selection::Ids((0..ids.len()).map(|position| ids.id(position)..ids.id(position) + 1).collect()))
}

/// As in `1-3,7`.
pub fn list(ids: &IndexSet) -> String {
    Selection::Ids(ids.ranges().collect()).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selection_has_the_ids_of_its_steps() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (first, tens, step) = (random.u64(0..10), random.u64(1..9), random.usize(1..5));
            let Ok(Selection::Ids(ranges)) = selection(&format!("{first}-{tens}_0:{step}")) else { panic!() };
            assert!(ranges.into_iter().flatten().eq((first..=tens * 10).step_by(step)));
        }
    }
}
