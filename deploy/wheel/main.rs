//! Prints the folder in which the wheel has put the function's and the layer's zips.

use std::io::{Error, Result};

fn main() -> Result<()> {
    let binary = std::env::current_exe()?.canonicalize()?;
    let prefix = binary.ancestors().nth(2).ok_or_else(|| Error::other("this command lies in no bin folder"))?;
    println!("{}", prefix.join("share/sfn-activity-worker").display());
    Ok(())
}
