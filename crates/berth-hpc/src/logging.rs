//! The log of long-running processes, and `BERTH_LOG` for all.

use tracing::level_filters::LevelFilter;

/// Costs a command nothing unless the variable is set.
pub fn start_if_asked() {
    if std::env::var_os("BERTH_LOG").is_some_and(|level| !level.is_empty()) {
        start();
    }
}

/// Sends messages to stderr, with the time. A level that is not known counts as `debug`, since whoever
/// sets the variable wants to see more.
pub fn start() {
    let asked = std::env::var("BERTH_LOG").ok().filter(|level| !level.is_empty());
    let _ = tracing_subscriber::fmt()
        .with_max_level(asked.map_or(LevelFilter::INFO, |level| level.parse().unwrap_or(LevelFilter::DEBUG)))
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .try_init();
}
