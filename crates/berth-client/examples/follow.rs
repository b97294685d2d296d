// Submits a job as `berth submit` would, and follows it to its end:
//     cargo run --example follow -- --array 1-5 -- sleep {task}

use std::time::Duration;

use berth_client::events::{Cursor, Filter, News};
use berth_client::{Folder, Subscription, location};
use berth_spec::{JobArgs, Submitter, Tell, options};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let tell: Tell = |remark| eprintln!("{remark:?}");
    let arguments: JobArgs = options::from_words(&Vec::from_iter(std::env::args_os().skip(1)))?;
    let mut folder = Folder::connect(location::usual()?, tell)?;
    let job = folder.submit(arguments.draft(&Submitter::this_process(tell))?)?.id;

    // From the folder's first event on, so also what happens before we ask.
    let filter = Filter { jobs: vec![job], topics: Vec::new() };
    let mut subscription = Subscription::after(Cursor::default(), filter);
    loop {
        for event in folder.await_events(&mut subscription, Duration::MAX)?.events {
            match event.news {
                News::Tasks(state, tasks) => println!("{} {}", tasks.len(), state.name()),
                News::Finished(counts) => std::process::exit(i32::from(!counts.all_succeeded())),
                _ => {}
            }
        }
    }
}
