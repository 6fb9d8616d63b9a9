//! The PostgreSQL server that `scripts/test` has started.

use std::path::Path;
use std::time::Duration;

use secrecy::SecretString;

use crate::store::postgres::Database;

/// The same database for the same folder.
pub(crate) async fn database_url(folder: &Path) -> SecretString {
    let server = std::env::var("ACPGATE_TEST_POSTGRES").expect("scripts/test starts PostgreSQL");
    let name = hex::encode(folder.file_name().unwrap().as_encoded_bytes());
    let (client, connection) =
        tokio_postgres::connect(&server, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    client.batch_execute(&format!("CREATE DATABASE t{name} TEMPLATE template0")).await.ok();
    format!("{server}/t{name}").into()
}

pub(crate) async fn member(folder: &Path) -> Database {
    let db = Database::open(&database_url(folder).await, &[]).await.unwrap();
    super::membership::join(&db, &db.node.to_string(), Duration::from_secs(60), true)
        .await
        .unwrap();
    db
}
