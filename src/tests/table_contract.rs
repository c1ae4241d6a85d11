//! One contract for the table: on the stand-in in memory and over HTTP, and on ministack's DynamoDB.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::rig::{Rig, secs};
use crate::drain::Host;
use crate::lease::dynamodb::DynamoDb;
use crate::lease::{Attributes, Item, Request, Table};
use crate::model::Stopped;
use crate::service::{Sdk, ServiceFault};
use crate::stand_in::http::Server;

fn attributes(object: Value) -> Attributes {
    object.as_object().unwrap().clone()
}

async fn keeps_the_contract(table: Arc<dyn Table>) {
    assert!(table.get("missing").await.unwrap().is_empty());
    assert_eq!(table.update("missing", 1, attributes(json!({"revision": 2}))).await.unwrap(), None);

    // A wake-up makes the item, and neither it nor a write disturbs what the other has set.
    assert_eq!(table.count_wake_up("a").await.unwrap(), attributes(json!({"id": "a", "wake_ups": 1})));
    let mut stored = attributes(serde_json::from_str(include_str!("../../tests/stored/lease-item-1.json")).unwrap());
    stored.retain(|name, _| name != "id" && name != "wake_ups");
    stored.insert("from_a_later_release".to_owned(), json!({"kept": [true, "語"]}));
    let written = table.update("a", 0, stored.clone()).await.unwrap().unwrap();
    assert!(stored.iter().all(|(name, value)| written[name] == *value) && written["wake_ups"] == 1);
    assert_eq!(table.update("a", 0, stored.clone()).await.unwrap(), None);
    assert_eq!(table.count_wake_up("a").await.unwrap()["wake_ups"], 2);

    let write = Request::Write(Box::new(Item { holder: None, ..Item::read(written).unwrap() }));
    let freed = write.send(&*table, "a").await.unwrap().unwrap();
    assert_eq!((freed.revision, freed.holder), (8, None));
    assert_eq!(write.send(&*table, "a").await.unwrap(), None);
    assert_eq!(table.get("a").await.unwrap()["from_a_later_release"], stored["from_a_later_release"]);

    table.update("gone", 0, attributes(json!({"revision": 1}))).await.unwrap().unwrap();
    for _ in 0..2 {
        table.delete("gone").await.unwrap();
        assert!(table.get("gone").await.unwrap().is_empty());
    }

    // Of five invocations that race for the lease, one polls, and it frees the lease afterwards.
    let rig = Rig::new();
    rig.start(json!({"delay_ms": 3_000}));
    let plan = rig.worker().table("contract").poll_time(secs(0.1)).plan().unwrap();
    let invoke = async |name: &str| {
        let host = Host { table: Some(table.clone()), id: name.to_owned(), ..rig.host(Some(secs(300))) };
        plan.invoke(&host, "{}").await.unwrap().stopped
    };
    let all = <[Stopped; 5]>::from(tokio::join!(invoke("a"), invoke("b"), invoke("c"), invoke("d"), invoke("e")));
    assert_eq!(all.iter().filter(|stopped| **stopped == Stopped::AlreadyAwake).count(), 4);
    assert_eq!(invoke("f").await, Stopped::Idle);
}

async fn refuses_what_dynamodb_refuses(table: &dyn Table) {
    let nested = |levels| (1..levels).fold(json!(1), |inner, _| json!([inner]));
    // With the key and the attribute's name, the first text makes 400 KB.
    let text = |bytes| json!("x".repeat(bytes));
    let limits = [
        (json!(1.1e-130), json!(9e-131)),
        (json!(-9.9e125), json!(-1e126)),
        (nested(32), nested(33)),
        (text(409_592), text(409_593)),
    ];
    for (id, (within, beyond)) in ["a", "b", "c", "d"].into_iter().zip(limits) {
        let refused = table.update(id, 0, attributes(json!({"value": beyond}))).await;
        assert_eq!(refused.unwrap_err().fault, ServiceFault::Rejected, "{id}");
        assert!(table.get(id).await.unwrap().is_empty());
        assert!(table.update(id, 0, attributes(json!({"value": within}))).await.unwrap().is_some());
    }
    assert_eq!(table.get(&"k".repeat(2_049)).await.unwrap_err().fault, ServiceFault::Rejected);
}

#[tokio::test]
async fn the_stand_in_refuses_numbers_items_and_keys_that_are_out_of_bounds() {
    refuses_what_dynamodb_refuses(&Rig::new().stack.stand_in).await;
    let server = Server::start(Rig::new().stack.stand_in, 0, Duration::ZERO).await.unwrap();
    refuses_what_dynamodb_refuses(&DynamoDb::new(Sdk::given(server.sdk_config()), "contract", "us-east-1")).await;
}

#[tokio::test(start_paused = true)]
async fn one_key_takes_1000_kb_of_writes_a_second_and_each_counts_the_whole_item() {
    let table = Rig::new().stack.stand_in;
    table.update("large", 0, attributes(json!({"revision": 1, "rest": "x".repeat(99 * 1_024)}))).await.unwrap();
    tokio::time::sleep(secs(1)).await;
    for _ in 0..5 {
        table.count_wake_up("large").await.unwrap();
        assert_eq!(table.update("large", 7, Attributes::new()).await.unwrap(), None);
    }
    assert_eq!(table.count_wake_up("large").await.unwrap_err().fault, ServiceFault::Throttled);
    table.count_wake_up("another").await.unwrap();
    table.get("large").await.unwrap();
    let used = table.with(|model, _| [model.table.writes.units_used, model.table.reads.units_used]);
    assert_eq!(used, [11 * 100 + 1, 25]);
}

#[tokio::test(start_paused = true)]
async fn the_stand_in_keeps_it_in_memory() {
    keeps_the_contract(Arc::new(Rig::new().stack.stand_in)).await;
}

#[tokio::test]
async fn the_stand_in_keeps_it_through_the_sdk() {
    let server = Server::start(Rig::new().stack.stand_in, 0, Duration::ZERO).await.unwrap();
    keeps_the_contract(Arc::new(DynamoDb::new(Sdk::given(server.sdk_config()), "contract", "us-east-1"))).await;
}

#[tokio::test]
#[ignore = "needs ministack: tests/e2e/run starts it and runs this"]
async fn ministack_keeps_it() {
    let port: u16 = std::env::var("MINISTACK_PORT").unwrap().parse().unwrap();
    let sdk = Server::start(Rig::new().stack.stand_in, 0, Duration::ZERO).await.unwrap().sdk_config();
    let sdk = sdk.into_builder().endpoint_url(format!("http://127.0.0.1:{port}")).build();
    keeps_the_contract(Arc::new(DynamoDb::new(Sdk::given(sdk), "contract", "us-east-1"))).await;
}
