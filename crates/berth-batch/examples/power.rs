//! Prints one core's power, to compare with DB12.

fn main() {
    println!("{:.2}", berth_batch::power::measure());
}
