//! An export that takes longer than one Lambda invocation. Each task writes one slice of the rows, and returns a
//! cursor that tells the next task where to continue.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sfn_activity_worker::{Context, Failure, Worker};

/// Long enough to write the current row and sync the file.
const TIME_TO_WRAP_UP: Duration = Duration::from_secs(1);

/// Both the input and the output, so that the state machine only has to pass it to the next slice.
#[derive(Deserialize, Serialize)]
struct Export {
    id: u64,
    rows: u64,
    #[serde(default)]
    cursor: Cursor,
    #[serde(default)]
    done: bool,
}

#[derive(Default, Deserialize, Serialize)]
struct Cursor {
    row: u64,
    bytes: u64,
}

async fn export_slice(folder: PathBuf, mut export: Export, context: Context) -> Result<Export, Failure> {
    let mut file =
        File::options().create(true).write(true).truncate(false).open(folder.join(format!("{}.csv", export.id)))?;
    // A slice may be tried twice. Cutting the file back to the cursor keeps each row in it once.
    file.set_len(export.cursor.bytes)?;
    file.seek(SeekFrom::End(0))?;
    while export.cursor.row < export.rows {
        // A row that is half fetched is dropped, and the next slice fetches it again.
        let row = tokio::select! {
            biased;
            () = context.wrap_up(TIME_TO_WRAP_UP) => break,
            row = fetch(export.cursor.row) => row,
        };
        file.write_all(row.as_bytes())?;
        export.cursor.row += 1;
    }
    file.sync_all()?;
    export.cursor.bytes = file.stream_position()?;
    export.done = export.cursor.row >= export.rows;
    Ok(export)
}

/// Simulates a slow database.
async fn fetch(row: u64) -> String {
    tokio::time::sleep(Duration::from_millis(100)).await;
    format!("{row},customer-{row}\n")
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = PathBuf::from(std::env::var_os("EXPORT_DIR").ok_or("set EXPORT_DIR to a folder for the exports")?);
    fs::create_dir_all(&folder)?;
    let worker =
        Worker::from_env().requeue(true).handler(move |export, context| export_slice(folder.clone(), export, context));
    Ok(worker.build()?.serve_lambda().await?)
}
