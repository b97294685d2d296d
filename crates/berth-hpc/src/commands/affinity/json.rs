//! Hosts for scripts: nothing is folded or cut off.

use berth_topo::GpuToken;
use berth_topo::affinity::{self, Host, Rank, Thread};
use serde_json::{Value, json};

use berth_client::json::cpu_numbers;

pub fn host(host: &Host) -> Value {
    let rank = |(local, rank): (usize, &Rank)| {
        json!({
            "rank": rank.number,
            "local_rank": local,
            "label": rank.label,
            "cpus": cpu_numbers(&rank.cpus),
            "gpus": gpus(&rank.gpus),
            "threads": Value::from_iter(rank.threads.iter().map(thread)),
            "plan": rank.plan.as_ref().map(|plan| json!({"cpus": cpu_numbers(&plan.cpus), "gpus": gpus(&plan.gpus)})),
            "differences": affinity::differences(rank, &host.topology),
        })
    };
    json!({
        "host": host.name,
        "allowed_cpus": cpu_numbers(&host.topology.allowed),
        "ranks": Value::from_iter(host.ranks.iter().enumerate().map(rank)),
    })
}

fn thread(thread: &Thread) -> Value {
    json!({"pid": thread.pid, "tid": thread.tid, "name": thread.name, "cpus": cpu_numbers(&thread.cpus)})
}

fn gpus(tokens: &[GpuToken]) -> Value {
    tokens.iter().map(|token| token.0.as_str()).collect()
}
