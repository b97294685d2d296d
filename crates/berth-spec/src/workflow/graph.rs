//! The steps of a workflow as they are read, and what each needs.

use std::collections::HashMap;
use std::ops::Range;

use berth_core::job::{Array, find_cycle};
use toml::de::DeTable;

use crate::error::Result;
use crate::options::{RequestOptions, TaskOptions};
use crate::parts::Leaders;
use crate::source::{Identity, Tasks};
use crate::step::{Builder, Built, Making, Origin, Whole};
use crate::toml_file::{File, Parsed, Value, each, suggestion};

/// A worker says by one byte which it has chosen.
const MAX_ALTERNATIVES: usize = 100;

/// The tables that have been read so far, by their order. Places are offsets in the whole file.
#[derive(Default)]
pub struct Graph {
    pub made: Making,
    /// Of each table, and of its `needs`.
    places: Vec<(usize, usize)>,
    orders: HashMap<String, u32>,
    /// The tables that each needs, and after them those that it follows.
    needs: Vec<Vec<u32>>,
    /// Which of its needs are its `needs-any`.
    tolerated: Vec<Range<usize>>,
    /// Needs of tables that come further down: the table, which of its needs, the name, and its place.
    ahead: Vec<(usize, usize, String, usize)>,
}

/// TOML's keys are written with either.
fn listed<'a, 'b>(
    table: &'a DeTable<'b>,
    spellings: [&str; 2],
) -> impl Iterator<Item = &'a Value<'b>> + use<'a, 'b> {
    spellings.map(|key| table.get(key)).into_iter().flatten().flat_map(each)
}

impl Graph {
    pub fn name(&mut self, file: &File, span: &Range<usize>, table: &DeTable) -> Result<()> {
        let name = file.name_of(span, table)?;
        let Some(earlier) = self.orders.insert(name.to_owned(), self.places.len() as u32) else {
            return Ok(());
        };
        let line = file.line_at(self.places[earlier as usize].0);
        Err(file.error(span.clone(), &format!("the name `{name}` is taken by the task on line {line}")))
    }

    /// The tables that one follows. They must stand above it, since it may take their entries.
    fn followed(&self, file: &File, table: &DeTable) -> Result<Vec<(String, u32)>> {
        let leader = |value: &Value| {
            let name = file.word(value)?;
            let order = self.orders.get(&name).copied().filter(|order| (*order as usize) < self.places.len());
            let advice =
                || suggestion(&name, self.orders.keys().map(String::as_str).filter(|other| **other != name));
            let order = order.ok_or_else(|| {
                file.error(
                    value.span(),
                    &format!("`needs-each` names a task above this one, and `{name}` is none{}", advice()),
                )
            })?;
            Ok((name, order))
        };
        listed(table, ["needs-each", "needs_each"]).map(leader).collect()
    }

    pub fn add(
        &mut self,
        file: &File,
        span: &Range<usize>,
        table: &DeTable,
        defaults: &TaskOptions,
        parsed: &mut Parsed,
    ) -> Result<()> {
        let (own, followed) = (file.task_options(table, parsed)?, self.followed(file, table)?);
        let (limits, has_request) = (own.terms.limits(), own.terms.request != RequestOptions::default());
        let (command, options) = (&file.command(span, table, &own)?, &own.over(defaults));
        let Making { steps, wholes, entries, texts } = &mut self.made;
        let first = steps.last().map_or(0, |last| last.plan.indexes.end);
        let leaders = followed.iter().map(|(name, order)| Leaders {
            job: None,
            name: format!("`{name}`"),
            steps: &steps[wholes[*order as usize].parts.clone()],
        });
        let leaders = &Vec::from_iter(leaders);
        let inherited = followed
            .first()
            .filter(|_| !options.inputs.has_source())
            .map(|(_, order)| Tasks::like(leaders[0].steps, wholes[*order as usize].identity));
        let (inherits, builder) = (
            inherited.is_some(),
            Builder { options, command, leaders, is_streamed: false, submitter: file.submitter },
        );
        let Built { mut parts, identity, pattern } = builder
            .build(inherited.map_or(Origin::Options, Origin::Inherited), first, entries, texts)
            .map_err(|error| error.at(file.place(span)))?;
        if identity == Identity::Step && !inherits {
            parts[0].array = Array::consecutive(first + 1, 1);
        }
        let alternatives = table.get("or").map(|tables| {
            let requests = file.alternatives(tables)?;
            match pattern
                .varying
                .iter()
                .any(|(name, _)| ["cores", "gpus", "mem", "resource"].contains(&name.as_str()))
            {
                true => Err(file.error(tables.span(), "a request with placeholders has no alternatives")),
                false if (1..=MAX_ALTERNATIVES).contains(&(requests.len() + usize::from(has_request))) => {
                    Ok(requests)
                }
                false => Err(file.error(
                    tables.span(),
                    &format!("a task can have from 1 to {MAX_ALTERNATIVES} alternatives"),
                )),
            }
        });
        let (alternatives, name, head) = (
            alternatives.transpose()?,
            file.name_of(span, table)?,
            (parts.len() > 1).then_some(steps.len() as u32),
        );
        for part in &mut parts {
            (part.name, part.plan.limits, part.plan.head) = (Some(name.to_owned()), limits, head);
            if let Some(alternatives) = &alternatives {
                // Else the default of one core would always fit first.
                part.plan.requests.retain(|_| has_request);
                part.plan.requests.extend_from_slice(alternatives);
            }
        }
        wholes.push(Whole { parts: steps.len()..steps.len() + parts.len(), identity });
        steps.append(&mut parts);
        self.add_needs(file, span, table, followed.into_iter().map(|(_, order)| order))
    }

    fn add_needs(
        &mut self,
        file: &File,
        span: &Range<usize>,
        table: &DeTable,
        followed: impl Iterator<Item = u32>,
    ) -> Result<()> {
        let (strict, mut needs) = (table.get("needs"), Vec::new());
        for need in strict.into_iter().flat_map(each).chain(listed(table, ["needs-any", "needs_any"])) {
            let name = file.word(need)?;
            let known = self.orders.get(&name).copied();
            if known.is_none() {
                self.ahead.push((self.needs.len(), needs.len(), name, file.start + need.span().start));
            }
            needs.push(known.unwrap_or_default());
        }
        self.tolerated.push(strict.map_or(0, |strict| each(strict).len())..needs.len());
        needs.extend(followed);
        self.needs.push(needs);
        self.places.push((
            file.start + span.start,
            file.start + strict.map_or(span.start, |needs| needs.span().start),
        ));
        Ok(())
    }

    pub fn finish(self, whole: &File) -> Result<Making> {
        let Self { mut made, places, orders, mut needs, tolerated, ahead } = self;
        for (table, which, name, place) in ahead {
            needs[table][which] = *orders.get(&name).ok_or_else(|| {
                let advice = suggestion(&name, orders.keys().map(String::as_str));
                whole.error(place..place, &format!("there is no task named `{name}`{advice}"))
            })?;
        }
        let head = |order: &u32| made.wholes[*order as usize].parts.start as u32;
        if let Some(cycle) = find_cycle(needs.len(), |table| &needs[table]) {
            let names = cycle
                .iter()
                .take(20)
                .chain(cycle.first())
                .filter_map(|table| made.steps[head(&(*table as u32)) as usize].name.as_deref());
            let (_, place) = places[cycle[0]];
            return Err(whole.error(
                place..place,
                &format!("there is a cycle: {}", Vec::from_iter(names).join(" needs ")),
            ));
        }
        for ((Whole { parts, .. }, needs), tolerated) in made.wholes.iter().zip(&needs).zip(tolerated) {
            let (strict, tolerated) = needs[..tolerated.end].split_at(tolerated.start);
            for part in &mut made.steps[parts.clone()] {
                part.plan.needs = strict.iter().chain(tolerated).map(head).collect();
                part.plan.tolerates =
                    tolerated.iter().filter(|need| !strict.contains(need)).map(head).collect();
            }
        }
        Ok(made)
    }
}
