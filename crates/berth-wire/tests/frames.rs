//! Handshakes and frames, joined in memory.

use berth_core::Bytes;
use berth_core::protocol::{ToServer, ToWorker};
use berth_wire::api::Request;
use berth_wire::frame::{MAX_FRAME_BYTES, Opener, Sealer};
use berth_wire::handshake::{Initiator, refusal, respond};
use berth_wire::{Error, Key};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// The client's sealer and the server's opener.
fn channel() -> (Sealer, Opener) {
    let key = Key::generate().unwrap();
    let (initiator, greeting) = Initiator::start(&key).unwrap();
    let (answer, _, opener) = respond(&key, &greeting).unwrap();
    (initiator.finish(&answer).unwrap().0, opener)
}

fn sealed(sealer: &mut Sealer, message: &[u8]) -> Vec<u8> {
    let mut wire = Vec::new();
    sealer.seal(&berth_core::encode(&Bytes::from(message.to_vec())), &mut wire).unwrap();
    wire
}

#[test]
fn each_side_refuses_another_key() {
    let (initiator, greeting) = Initiator::start(&Key::generate().unwrap()).unwrap();
    assert!(matches!(respond(&Key::generate().unwrap(), &greeting), Err(Error::WrongKey)));
    assert!(matches!(initiator.finish(&refusal()), Err(Error::WrongKey)));
}

#[test]
fn traffic_is_hidden_and_cannot_be_changed_or_replayed() {
    let (mut sealer, mut opener) = channel();
    let wire = sealed(&mut sealer, b"PASSWORD=swordfish");
    assert!(!wire.windows(9).any(|bytes| bytes == b"swordfish"));
    opener.input().extend(wire.repeat(2));
    assert!(opener.open::<Bytes>(100).unwrap().is_some());
    assert!(matches!(opener.open::<Bytes>(100), Err(Error::Tampered)));

    let (mut sealer, mut opener) = channel();
    *opener.input() = sealed(&mut sealer, b"hello");
    opener.input()[5] ^= 1;
    assert!(matches!(opener.open::<Bytes>(100), Err(Error::Tampered)));
}

#[test]
fn fields_of_a_newer_version_are_skipped() {
    #[derive(minicbor::Encode)]
    enum Newer {
        #[n(2)]
        Ping(#[n(0)] u64, #[n(1)] Option<String>),
    }
    let message = berth_core::encode(&Newer::Ping(7, Some("more".into())));
    assert_eq!(minicbor::decode::<ToServer>(&message).unwrap(), ToServer::Ping(7));
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn messages_arrive_whole_however_the_stream_is_cut(sizes in prop::collection::vec(0..150_000usize, 1..4), piece in 1..90_000usize) {
        let (mut sealer, mut opener) = channel();
        let messages: Vec<Vec<u8>> = sizes.iter().map(|size| vec![*size as u8; *size]).collect();
        let wire: Vec<u8> = messages.iter().flat_map(|message| sealed(&mut sealer, message)).collect();
        let mut received = Vec::new();
        for piece in wire.chunks(piece) {
            opener.input().extend(piece);
            received.extend(std::iter::from_fn(|| opener.open::<Bytes>(MAX_FRAME_BYTES).unwrap()).map(Vec::from));
        }
        prop_assert_eq!(received, messages);
    }

    #[test]
    fn a_message_that_is_cut_short_is_an_error(job in any::<u64>(), cut in 1..6usize) {
        let message = berth_core::encode(&Request::Why(berth_core::JobId(job), Some(job)));
        prop_assert!(minicbor::decode::<Request>(&message).is_ok());
        prop_assert!(minicbor::decode::<Request>(&message[..message.len() - cut]).is_err());
        prop_assert!(minicbor::decode::<ToWorker>(&message[cut..]).is_err());
    }
}
