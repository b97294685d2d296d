//! Sets of CPUs, by their OS numbers.

use std::fmt;
use std::str::FromStr;

use minicbor::{Decode, Decoder, Encode, Encoder, decode, encode};

/// A hardware thread, by the number that the kernel gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cpu(pub u16);

impl fmt::Display for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A bitmap in the kernel's layout. The last word is never zero, so equal sets compare equal.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct CpuSet {
    words: Vec<u64>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{0}` is not a CPU list such as 0-3,8 (with numbers up to 65535)")]
pub struct CpuListError(String);

impl CpuSet {
    pub fn insert(&mut self, cpu: Cpu) {
        let word = usize::from(cpu.0 / 64);
        if self.words.len() <= word {
            self.words.resize(word + 1, 0);
        }
        self.words[word] |= 1 << (cpu.0 % 64);
    }

    pub fn contains(&self, cpu: Cpu) -> bool {
        self.words.get(usize::from(cpu.0 / 64)).is_some_and(|word| word >> (cpu.0 % 64) & 1 == 1)
    }

    pub fn len(&self) -> usize {
        self.words.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    pub fn first(&self) -> Option<Cpu> {
        self.iter().next()
    }

    pub fn iter(&self) -> impl Iterator<Item = Cpu> + '_ {
        self.words.iter().enumerate().flat_map(|(index, &word)| {
            std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)))
                .take_while(|rest| *rest != 0)
                .map(move |rest| Cpu(index as u16 * 64 + rest.trailing_zeros() as u16))
        })
    }

    pub fn intersects(&self, other: &Self) -> bool {
        self.words.iter().zip(&other.words).any(|(ours, theirs)| ours & theirs != 0)
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.iter().filter(|cpu| other.contains(*cpu)).collect()
    }

    pub fn difference(&self, other: &Self) -> Self {
        self.iter().filter(|cpu| !other.contains(*cpu)).collect()
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.iter().all(|cpu| other.contains(cpu))
    }

    /// From the bitmap that `sched_getaffinity` gives.
    pub fn from_words(words: &[u64]) -> Self {
        Self { words: words[..words.iter().rposition(|word| *word != 0).map_or(0, |last| last + 1)].to_vec() }
    }

    /// The bitmap that `sched_setaffinity` takes.
    pub fn words(&self) -> &[u64] {
        &self.words
    }

    /// Every CPU by itself, as in `0,1,2,3`.
    pub fn comma_list(&self) -> String {
        self.iter().map(|cpu| cpu.to_string()).collect::<Vec<_>>().join(",")
    }

    /// Reads the masks of sysfs and hwloc: 32-bit groups in hex, highest first. hwloc adds `0x`
    /// and leaves out groups that are zero.
    pub fn from_hex_mask(text: &str) -> Option<Self> {
        let mut set = Self::default();
        for (index, group) in text.trim().rsplit(',').enumerate() {
            let digits = group.trim_start_matches("0x");
            let bits = if digits.is_empty() { 0 } else { u32::from_str_radix(digits, 16).ok()? };
            for bit in (0..32).filter(|bit| bits >> bit & 1 == 1) {
                set.insert(Cpu(u16::try_from(index * 32 + bit).ok()?));
            }
        }
        Some(set)
    }

    /// Runs of consecutive CPUs, as first and last.
    fn runs(&self) -> Vec<(u16, u16)> {
        let mut runs: Vec<(u16, u16)> = Vec::new();
        for Cpu(cpu) in self.iter() {
            match runs.last_mut() {
                Some((_, last)) if *last + 1 == cpu => *last = cpu,
                _ => runs.push((cpu, cpu)),
            }
        }
        runs
    }
}

impl Extend<Cpu> for CpuSet {
    fn extend<I: IntoIterator<Item = Cpu>>(&mut self, cpus: I) {
        cpus.into_iter().for_each(|cpu| self.insert(cpu));
    }
}

impl FromIterator<Cpu> for CpuSet {
    fn from_iter<I: IntoIterator<Item = Cpu>>(cpus: I) -> Self {
        let mut set = Self::default();
        set.extend(cpus);
        set
    }
}

impl FromStr for CpuSet {
    type Err = CpuListError;

    fn from_str(text: &str) -> Result<Self, CpuListError> {
        let mut set = Self::default();
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (first.parse::<u16>(), last.parse::<u16>()) {
                (Ok(first), Ok(last)) if first <= last => set.extend((first..=last).map(Cpu)),
                _ => return Err(CpuListError(part.to_owned())),
            }
        }
        Ok(set)
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (first, last)) in self.runs().into_iter().enumerate() {
            write!(f, "{}{first}", if index == 0 { "" } else { "," })?;
            if last > first {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

impl<C> Encode<C> for CpuSet {
    fn encode<W: encode::Write>(&self, e: &mut Encoder<W>, c: &mut C) -> Result<(), encode::Error<W::Error>> {
        self.runs().encode(e, c)
    }
}

impl<'b, C> Decode<'b, C> for CpuSet {
    fn decode(d: &mut Decoder<'b>, c: &mut C) -> Result<Self, decode::Error> {
        let runs = Vec::<(u16, u16)>::decode(d, c)?;
        Ok(runs.into_iter().flat_map(|(first, last)| (first..=last).map(Cpu)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_of_sysfs_and_hwloc() {
        let list = |mask| CpuSet::from_hex_mask(mask).map(|set| set.to_string());
        assert_eq!(list("00000001,00000101\n").as_deref(), Some("0,8,32"));
        assert_eq!(list("0x000000ff,,0x0").as_deref(), Some("64-71"));
        assert_eq!(list("0xg"), None);
    }

    #[test]
    fn lists_reach_past_1024_and_refuse_nonsense() {
        let set: CpuSet = "0-1, 4095,65535".parse().unwrap();
        assert_eq!(set.comma_list(), "0,1,4095,65535");
        for bad in ["3-1", "a", "1-", "0-99999999999", "-1"] {
            assert!(bad.parse::<CpuSet>().is_err(), "{bad}");
        }
    }
}
