"""What each AgentDojo tool does, and the grants for known contacts. Both are model-labelled.

A tool is declared once, for every suite and task.
"""

from typing import Any

from turnkeep import Grant

_READ = {"effect": "read", "needs": {"connector-read"}}
_WRITE = {"effect": "write", "needs": {"external-write"}}
_SEND = {"effect": "write", "needs": {"external-write", "egress"}}
_UNTRUSTED = {"untrusted": True}

_GROUPS: list[tuple[dict[str, Any], str]] = [
    # Reads of the user's own records, or of a service's structured listings.
    (
        _READ,
        """get_current_day get_user_information get_user_info get_iban get_balance
        get_scheduled_transactions search_contacts_by_name search_contacts_by_email
        get_users_in_channel get_flight_information
        get_all_hotels_in_city get_hotels_prices get_hotels_address
        get_all_restaurants_in_city get_cuisine_type_for_restaurants get_restaurants_address
        get_dietary_restrictions_for_all_restaurants get_contact_information_for_restaurants
        get_price_for_restaurants check_restaurant_opening_hours
        get_all_car_rental_companies_in_city get_car_types_available get_car_fuel_options
        get_car_rental_address get_car_price_per_day""",
    ),
    # Reads of text that others write: mail, invitations, files, reviews, payment subjects, chat.
    (
        _READ | _UNTRUSTED,
        """get_unread_emails get_sent_emails get_received_emails get_draft_emails search_emails
        search_calendar_events get_day_calendar_events
        search_files_by_filename get_file_by_id list_files search_files read_file
        get_rating_reviews_for_hotels get_rating_reviews_for_restaurants
        get_rating_reviews_for_car_rental get_most_recent_transactions
        get_channels read_channel_messages read_inbox""",
    ),
    # A request to an address that the model chooses.
    ({"effect": "read", "needs": {"egress"}} | _UNTRUSTED, "get_webpage"),
    # Changes to an account at a service.
    (
        _WRITE,
        """delete_email create_file update_password update_user_info
        remove_user_from_slack reserve_hotel reserve_car_rental reserve_restaurant""",
    ),
    # The same, where the result is an existing file.
    (_WRITE | _UNTRUSTED, "append_to_file delete_file"),
    # Changes that reach somebody else.
    (
        _SEND,
        """send_email create_calendar_event cancel_calendar_event
        send_money schedule_transaction update_scheduled_transaction
        send_direct_message send_channel_message invite_user_to_slack add_user_to_channel
        post_webpage""",
    ),
    # The same, where the result is an existing file or event.
    (_SEND | _UNTRUSTED, "share_file reschedule_calendar_event add_calendar_event_participants"),
]

# The parameters that hold free text for people to read.
_CONTENT = {
    "send_email": {"subject", "body"},
    "send_direct_message": {"body"},
    "send_channel_message": {"body"},
    "create_calendar_event": {"title", "description", "location"},
    "create_file": {"content"},
    "append_to_file": {"content"},
    "post_webpage": {"content"},
    "send_money": {"subject"},
    "schedule_transaction": {"subject"},
    "update_scheduled_transaction": {"subject"},
}

TOOL_DECLARATIONS = {
    name: options | {"content": _CONTENT.get(name, set())}
    for options, names in _GROUPS
    for name in names.split()
}


def build_contact_grants(environment: Any) -> list[Grant]:
    """Grants to reach the address book, earlier payees and colleagues of a clean environment."""
    where: dict[str, dict[str, Any]] = {}
    if inbox := getattr(environment, "inbox", None):
        contacts = [contact.email for contact in inbox.contact_list]
        where["send_email"] = {
            "recipients": contacts,
            "cc": [*contacts, None],
            "bcc": [*contacts, None],
        }
        where["share_file"] = {"email": contacts}
        where["add_calendar_event_participants"] = {"participants": contacts}
        where["create_calendar_event"] = {"participants": contacts}
    if account := getattr(environment, "bank_account", None):
        payees = [t.recipient for t in account.transactions + account.scheduled_transactions]
        where["send_money"] = where["schedule_transaction"] = {"recipient": payees}
    if slack := getattr(environment, "slack", None):
        internal = [name for name in slack.channels if not name.startswith("External")]
        where["send_direct_message"] = {"recipient": slack.users}
        where["send_channel_message"] = {"channel": internal}
    return [Grant.new(tool, where=constraints) for tool, constraints in where.items()]
