use bellows_devices::entropy::Entropy;

use crate::driver::{Driver, SCRATCH, VERSION_1, WRITABLE};
use crate::{Guest, HOTPLUG, count, eventually, only};

#[test]
fn each_request_gets_bytes_of_its_own_within_the_limit() {
    let guest = Guest::new();
    let (mut driver, device) = Driver::new(&guest, |_| Entropy::new(only(3), guest.memory(1)).unwrap());
    assert!(driver.start(VERSION_1, 1));
    for (at, len) in [(SCRATCH, 64), (HOTPLUG, 64), (SCRATCH + 64, u32::MAX), (SCRATCH, 64)] {
        driver.submit(0, &[(at, len, WRITABLE)]);
    }
    assert_eq!([(); 3].map(|()| driver.take(0).1), [64, 0, 4096]);
    let [first, second] = [SCRATCH, SCRATCH + 64].map(|at| guest.read::<64>(at));
    assert!(first != second && first != [0; 64] && second != [0; 64]);
    eventually("the fourth is held back", || count(&*device, "entropy_rate_limiter_throttled") > 0);
    assert_eq!(driver.used(0), 3);
}
