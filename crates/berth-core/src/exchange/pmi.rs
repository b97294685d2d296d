//! The answers to ranks that speak PMI-1 or PMI-2: those of MPICH, Intel MPI and MVAPICH.

use bstr::ByteSlice;

use super::wire::{Request, Rubbish, Version, encode};
use super::{Action, Exchange, Misstep, Wait};

/// What ranks are told of how long a name, a key and a value may be. They cut what is longer into pieces.
const MOST: [(&str, &[u8]); 3] = [("kvsname_max", b"256"), ("keylen_max", b"256"), ("vallen_max", b"1024")];
const VALUE_BYTES: usize = 1024;

const OK: (&str, &[u8]) = ("rc", b"0");

impl Exchange {
    /// A rank has one request open at a time.
    pub fn handle_request(&mut self, local: usize, request: Request) {
        if self.ranks[local].wait.is_some() || self.serve(local, &request).is_none() {
            self.handle_rubbish(local, Rubbish::of(request.command()));
        }
        self.advance();
    }

    pub fn handle_rubbish(&mut self, local: usize, Rubbish(bytes): Rubbish) {
        self.fail(self.rank(local), Misstep::Rubbish(bytes.to_str_lossy().trim_end().into()));
    }

    /// None if it makes no sense.
    fn serve(&mut self, local: usize, request: &Request) -> Option<()> {
        let [rank, size] = [self.rank(local), self.size()].map(|number| number.to_string());
        let (name, key) = (self.name.clone(), request.get("key"));
        let mut reply = |command: &str, fields: &[(&str, &[u8])]| {
            self.actions.push_back(Action::Reply(local, reply_to(request, command, fields)))
        };
        match (request.version, request.command().to_str().ok()?) {
            (Version::One, "init") => {
                let [version, minor]: [&[u8]; 2] =
                    if request.asks_for_version_two() { [b"2", b"0"] } else { [b"1", b"1"] };
                reply("response_to_init", &[("pmi_version", version), ("pmi_subversion", minor), OK]);
                self.join(local);
            }
            (Version::Two, "fullinit") => reply(
                "fullinit-response",
                &[
                    ("pmi-version", b"2"),
                    ("pmi-subversion", b"0"),
                    ("rank", rank.as_bytes()),
                    ("size", size.as_bytes()),
                    ("appnum", b"0"),
                    ("debugged", b"FALSE"),
                    ("pmiverbose", b"FALSE"),
                    OK,
                ],
            ),
            (Version::One, "get_maxes") => reply("maxes", &MOST),
            (Version::One, "get_appnum") => reply("appnum", &[("appnum", b"0")]),
            (Version::One, "get_universe_size") => reply("universe_size", &[("size", size.as_bytes())]),
            (Version::One, "get_my_kvsname") => reply("my_kvsname", &[("kvsname", name.as_bytes())]),
            (Version::Two, "job-getid") => reply("job-getid-response", &[("jobid", name.as_bytes()), OK]),
            (Version::One, "put") | (Version::Two, "kvs-put") => {
                let (key, value) = key.zip(request.get("value"))?;
                reply(request.version.choose("put_result", "kvs-put-response"), &[OK]);
                self.put(local, key, value);
            }
            (Version::One, "get") | (Version::Two, "kvs-get" | "info-getjobattr") => {
                let value = match key? {
                    b"PMI_process_mapping" => self.mapping().map(String::into_bytes),
                    b"universeSize" if request.command() == b"info-getjobattr" => Some(size.into_bytes()),
                    key => self.table.get(key).map(Vec::from),
                };
                self.actions.push_back(Action::Reply(local, found(request, value.as_deref())));
            }
            (Version::Two, "info-putnodeattr") => {
                let (key, value) = key.zip(request.get("value"))?;
                reply("info-putnodeattr-response", &[OK]);
                self.put_on_node(local, key, value);
            }
            (Version::Two, "info-getnodeattr") => match self.of_node.get(key?) {
                None if request.get("wait").is_some_and(|wait| wait.eq_ignore_ascii_case(b"true")) => {
                    self.ranks[local].wait = Some(Wait::Value(request.clone()))
                }
                value => {
                    self.actions.push_back(Action::Reply(local, found(request, value.map(Vec::as_slice))))
                }
            },
            (Version::One, "barrier_in") if request.get("group").is_some_and(|group| group != b"WORLD") => {
                self.handle_unserved(local, "a barrier of some of the ranks")
            }
            (Version::One, "barrier_in") | (Version::Two, "kvs-fence") => {
                let release =
                    reply_to(request, request.version.choose("barrier_out", "kvs-fence-response"), &[OK]);
                self.ranks[local].wait = Some(Wait::Barrier(release));
            }
            (_, "finalize") => {
                reply(request.version.choose("finalize_ack", "finalize-response"), &[OK]);
                self.handle_finalize(local);
            }
            (_, "abort") => {
                let code = request.get("exitcode").and_then(|code| code.to_str().ok()?.parse().ok());
                self.handle_abort(local, code.unwrap_or(1));
            }
            (_, "spawn") => self.handle_unserved(local, "MPI_Comm_spawn"),
            (_, "publish_name" | "unpublish_name" | "name-publish" | "name-unpublish") => {
                self.handle_unserved(local, "MPI_Publish_name")
            }
            (_, "lookup_name" | "name-lookup") => self.handle_unserved(local, "MPI_Lookup_name"),
            (_, "job-connect" | "job-disconnect") => self.handle_unserved(local, "MPI_Comm_connect"),
            _ => return None,
        }
        Some(())
    }

    fn put_on_node(&mut self, local: usize, key: &[u8], value: &[u8]) {
        if !self.has_room_for(local, key.len() + value.len()) {
            return;
        }
        self.kept_bytes += key.len() + value.len();
        self.of_node.insert(key.into(), value.into());
        for (local, rank) in self.ranks.iter_mut().enumerate() {
            let is_for_it =
                |wait: &mut Wait| matches!(wait, Wait::Value(request) if request.get("key") == Some(key));
            if let Some(Wait::Value(request)) = rank.wait.take_if(is_for_it) {
                self.actions.push_back(Action::Reply(local, found(&request, Some(value))));
            }
        }
    }

    /// Blocks of a first node, how many nodes, and the ranks on each. Without it, a library compares host names.
    fn mapping(&self) -> Option<String> {
        let mut first = 0;
        let blocks = self.nodes.chunk_by(|one, next| one == next).map(|alike| {
            first += alike.len();
            format!(",({},{},{})", first - alike.len(), alike.len(), alike[0])
        });
        Some(format!("(vector{})", String::from_iter(blocks))).filter(|text| text.len() < VALUE_BYTES)
    }
}

impl Version {
    fn choose<T>(self, one: T, two: T) -> T {
        if self == Self::One { one } else { two }
    }
}

fn reply_to(request: &Request, command: &str, fields: &[(&str, &[u8])]) -> Vec<u8> {
    let thread = request.get("thrid").map(|thread| ("thrid", thread));
    let all = [("cmd", command.as_bytes())].into_iter().chain(thread).chain(fields.iter().copied());
    encode(request.version, &Vec::from_iter(all))
}

fn found(request: &Request, value: Option<&[u8]>) -> Vec<u8> {
    let command = format!("{}-response", request.command().as_bstr());
    match (request.version, value) {
        (Version::One, Some(value)) => reply_to(request, "get_result", &[OK, ("value", value)]),
        (Version::One, None) => reply_to(request, "get_result", &[("rc", b"-1"), ("msg", b"key_not_found")]),
        (Version::Two, Some(value)) => {
            reply_to(request, &command, &[("found", b"TRUE"), ("value", value), OK])
        }
        (Version::Two, None) => reply_to(request, &command, &[("found", b"FALSE"), OK]),
    }
}
