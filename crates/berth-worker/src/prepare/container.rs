//! `--container`: the words that go before a command, so that Apptainer or Singularity runs it.

use std::os::unix::ffi::OsStringExt;

use berth_core::Bytes;
use berth_core::job::{Environment, Invocation, WorkerContext};
use berth_topo::Vendor;
use bstr::ByteSlice;
use minicbor::{Decode, Encode};

use super::files::path;
use crate::failure::Failure;

#[derive(Encode, Decode)]
pub struct Entrance {
    #[n(0)]
    pub words: Vec<Bytes>,
}

impl Entrance {
    /// None for a task without a container. It also sees the folders in `more`.
    pub(crate) fn new(
        invocation: Invocation,
        context: &WorkerContext,
        search_path: Option<&[u8]>,
        more: &[&[u8]],
    ) -> Result<Option<Self>, Failure> {
        let Some(image) = invocation.image()? else { return Ok(None) };
        std::fs::metadata(path(&image))
            .map_err(|error| Failure::of(format_args!("read the image {}", image.as_bstr()), error))?;
        let program = berth_host::find_container_program(search_path).map_err(Failure::Cause)?;
        Self::of(program.into_os_string().into_vec(), invocation, context, more).map(Some)
    }

    /// With a program that need not be there.
    pub fn of(
        program: Vec<u8>,
        invocation: Invocation,
        context: &WorkerContext,
        more: &[&[u8]],
    ) -> Result<Self, Failure> {
        let Invocation { id, job, step, placement, .. } = invocation;
        // Without the last, it would run the values of variables as shell code.
        let mut words = vec![program, b"--silent".into(), b"exec".into(), b"--no-eval".into()];
        let script = job.script.as_ref().map(|script| match script.text {
            Some(_) => [&context.state_folder[..], b"/", &script.copy(id.job)].concat(),
            None => script.path.to_vec(),
        });
        let scratch = step.program.scratch.as_ref().map(|_| context.scratch_of(id));
        let own = [
            Some(job.folder.to_vec()),
            Some(invocation.cwd()?),
            scratch,
            context.results_folder.clone(),
            script,
        ];
        let mut seen =
            Vec::from_iter(own.into_iter().flatten().chain(more.iter().map(|folder| folder.to_vec())));
        seen.retain(|file| path(file).is_absolute() && path(file).parent().is_some() && path(file).exists());
        seen.dedup();
        for file in seen {
            // Unlike --bind, this can name a path with a comma or a colon.
            let file = file.replace("\"", "\"\"");
            let mount = [b"type=bind,\"source=", &file[..], b"\",\"destination=", &file, b"\""];
            words.extend([b"--mount".into(), mount.concat()]);
        }
        words.extend([b"--pwd".into(), invocation.workplace(context)?]);
        words.extend(match context.gpus.vendor.filter(|_| !placement.gpus.is_empty()) {
            Some(Vendor::Nvidia) => Some(b"--nv".into()),
            Some(Vendor::Amd) => Some(b"--rocm".into()),
            Some(Vendor::Intel) | None => None,
        });
        let arguments = step.program.container.iter().flat_map(|container| &container.arguments);
        words.extend(arguments.map(|argument| argument.to_vec()).chain(invocation.image()?));
        Ok(Self { words: words.into_iter().map(Bytes::from).collect() })
    }

    pub fn around(&self, argv: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
        self.words.iter().map(|word| word.to_vec()).chain(argv).collect()
    }

    /// The same variables under names by which they outlast `--cleanenv`, and win over the image's own.
    pub(crate) fn carried<'a>(&self, variables: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> Environment {
        let prefix: &[u8] =
            if self.words[0].ends_with(b"apptainer") { b"APPTAINERENV_" } else { b"SINGULARITYENV_" };
        let own =
            variables.filter(|(name, _)| !matches!(*name, b"PWD" | b"HOME") && !name.starts_with(prefix));
        own.map(|(name, value)| ([prefix, name].concat(), value.to_vec())).collect()
    }
}
