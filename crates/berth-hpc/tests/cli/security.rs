//! Who gets in, and what others can see. Everything here talks only to the test's own server.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use berth_wire::api::Role;
use berth_wire::frame::Sealer;
use berth_wire::handshake::{GREETING_BYTES, Initiator};
use berth_wire::{Access, Key};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::support::*;

fn connect(access: &Access) -> TcpStream {
    let stream = TcpStream::connect(&access.addresses[0]).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream
}

fn shake_hands(access: &Access) -> (TcpStream, Sealer) {
    let (mut stream, (initiator, greeting), mut answer) =
        (connect(access), Initiator::start(&access.key).unwrap(), [0; GREETING_BYTES]);
    stream.write_all(&greeting).unwrap();
    stream.read_exact(&mut answer).unwrap();
    (stream, initiator.finish(&answer).unwrap().0)
}

#[track_caller]
fn assert_dropped(mut stream: TcpStream) {
    assert!(matches!(
        stream.read(&mut [0]).map_err(|error| error.kind()),
        Ok(0) | Err(std::io::ErrorKind::ConnectionReset)
    ));
}

#[test]
fn strangers_are_refused_while_clients_go_on() {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    let sh = Shell::new();
    // Fewer descriptors than strangers.
    let (server, _worker) = (sh.start("prlimit --nofile=512 berth server start").ready(), sh.worker(FOUR));
    let access = Access::read(&sh.path(".berth")).unwrap();
    let silent: Vec<TcpStream> = (0..1000).map(|_| connect(&access)).collect();

    sh.out("mkdir wrong remote");
    Access { socket: "elsewhere".into(), ..access.clone() }.write(&sh.path("remote")).unwrap();
    Access { key: Key::generate().unwrap(), socket: "elsewhere".into(), ..access.clone() }
        .write(&sh.path("wrong"))
        .unwrap();
    sh.out("berth submit --dir remote --wait -- true");
    for command in ["submit -- true", "worker start"] {
        sh.run(&format!("berth --dir wrong {command}")).exits(3).says("the key was refused");
    }

    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20 {
        let mut stream = connect(&access);
        stream.write_all(&std::iter::repeat_with(|| random.u8(..)).take(500).collect::<Vec<_>>()).unwrap();
        assert_dropped(stream);
    }
    // Above the limit before a peer has proved itself, and above the one after.
    for (role, length) in [(None, 1000), (Some(Role::Client), u32::MAX)] {
        let ((mut stream, mut sealer), mut bytes) = (shake_hands(&access), Vec::new());
        role.into_iter().for_each(|role| sealer.seal(&berth_core::encode(&role), &mut bytes).unwrap());
        sealer.seal_bytes(&u32::to_be_bytes(length), &mut bytes).unwrap();
        stream.write_all(&bytes).unwrap();
        assert_dropped(stream);
    }

    silent.into_iter().for_each(assert_dropped);
    assert_eq!(sh.out("berth submit --dir remote --wait -- true"), "2\n");
    assert!(peak_mib(server.pid()) < 60);
}

#[test]
fn a_worker_needs_only_a_copy_of_the_access_file_also_after_a_restart() {
    let sh = Shell::new();
    let server = sh.server();
    sh.out("mkdir node; cp .berth/access.json node");
    let _worker = sh.worker("--dir node");
    server.stop_with(nix::sys::signal::Signal::SIGKILL);
    let _server = sh.server();
    sh.out("berth submit --wait -- true");
}

#[test]
fn the_folder_is_private_and_the_key_is_only_in_its_file() {
    let sh = Shell::new();
    let visit = "set -e; umask 0; mkdir .berth; trap 'berth server stop' EXIT
        berth server start --detach; berth worker start --detach
        berth submit --wait --shell 'env; cat /proc/$PPID/cmdline /proc/$PPID/environ'
        berth server status --json; berth worker list --json; berth log 1; cat .berth/*.log
        find .berth -perm /077 > open";
    let seen = sh.out(visit);
    assert!(!seen.contains(sh.json("cat .berth/access.json")["key"].as_str().unwrap()));
    assert_eq!(sh.lines("open"), [""; 0]);
}

#[test]
fn a_run_opens_no_network_socket() {
    let sh = Shell::new();
    let run = sh.start(&format!("berth run --shell 'echo >> begun; {GATE}'"));
    sh.await_lines("begun", 1);
    let sockets = sh.out(&format!(
        "readlink /proc/{{{},{}}}/fd/* | grep socket | tr -dc '0-9\\n'",
        run.pid(),
        run.inner()
    ));
    let unix = sh.out("cat /proc/net/unix");
    assert!(sockets.lines().all(|inode| unix.split_whitespace().any(|word| word == inode)), "{sockets}");
}
